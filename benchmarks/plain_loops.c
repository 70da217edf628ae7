// The three Hogwild examples as hand-written SGD, sample by sample: the limit of the machine.
#include <math.h>
#include <stdint.h>

void linear(float rate, long count, const int32_t* starts, const int32_t* features,
            const float* values, const float* labels, float* weights) {
  for (long i = 0; i < count; ++i) {
    float score = 0;
    for (int j = starts[i]; j < starts[i + 1]; ++j) score += weights[features[j]] * values[j];
    float step = rate * labels[i] / (1 + expf(labels[i] * score));
    for (int j = starts[i]; j < starts[i + 1]; ++j) weights[features[j]] += step * values[j];
  }
}

void ratings(float rate, long count, const uint32_t* user, const uint32_t* item,
             const float* rating, float* items, float* users) {
  for (long i = 0; i < count; ++i) {
    float *restrict u = users + 16 * user[i], *restrict v = items + 16 * item[i];
    float error = -rating[i];
    for (int j = 0; j < 16; ++j) error += j ? u[j] * v[j] : u[j] + v[j];
    for (int j = 0; j < 16; ++j) {
      float old = u[j];
      u[j] -= rate * (error * (j ? v[j] : 1) + 0.1f * old);
      v[j] -= rate * (error * (j ? old : 1) + 0.1f * v[j]);
    }
  }
}

void words(float rate, long count, const uint32_t* rows, float* contexts, float* vectors) {
  for (long i = 0; i < count; ++i, rows += 5) {
    float *restrict word = vectors + 32 * rows[0], change[32] = {0};
    for (int k = 1; k < 5; ++k) {
      float *restrict context = contexts + 32 * rows[k], score = 0;
      for (int j = 0; j < 32; ++j) score += word[j] * context[j];
      float step = rate * ((k == 1) - 1 / (1 + expf(-score)));
      for (int j = 0; j < 32; ++j) change[j] += step * context[j], context[j] += step * word[j];
    }
    for (int j = 0; j < 32; ++j) word[j] += change[j];
  }
}
