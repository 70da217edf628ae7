"""The optional C++ kernel, which moves rows of tables on a CPU."""
