"""Fine-tunes pretrained GPT-2 on a text file, on one machine or on several across a slow link.

    python finetune_gpt2.py input.txt
    python finetune_gpt2.py input.txt --coordinator HOST:PORT --processes N --id I

Run the second once on each machine. HOST is process 0's address. The model is in gpt2.py.
"""

import argparse
import functools
import pathlib
import sys
import time

import gpt2
import jax
import numpy as np
import optax

import jaxdist
from jaxdist import codecs
from jaxdist.demo.text import read_text

CODECS = {
    "1": codecs.signs(1),
    "2": codecs.signs(2),
    "4": codecs.quantize(4),
    "8": codecs.quantize(8),
    "none": None,
}
FROZEN = {"base": True, "adapters": False}


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, but got {text}")
    return int(text)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
flag = parser.add_argument
flag("text", type=pathlib.Path, help="its last twentieth is held out")
flag("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
flag("--save", type=pathlib.Path, help="a folder where process 0 leaves the result, for --model")
flag("--steps", type=count, default=640)
flag("--batch-size", type=count, default=4, help="on each machine")
flag("--context", type=count, default=64, help="tokens in each example")
flag("--learning-rate", type=float, help="1e-4, or with --lora 2e-3")
flag("--eval-every", type=count, default=32)
flag("--sync-every", type=count, default=32, help="steps in which the model crosses the link once")
flag("--overlap", type=int, default=6, help="steps that go on while a fragment crosses")
flag("--fragments", type=count, default=4, help="parts of the model that take turns")
flag("--bits", choices=CODECS, default="4", help="for each number that is sent")
flag("--outer-momentum", type=float, default=0.6, help="0 is plain averaging")
flag("--lora", type=count, metavar="RANK", help="train and send only adapters of this rank")
flag("--offload", action="store_true", help="keep the exchange's state in host memory")
flag("--coordinator")
flag("--processes", type=count)
flag("--id", type=int)


def read_tokens(path, tokenizer, context):
    """The tokens to train on, and those held out."""
    try:
        tokens = np.array(tokenizer.encode(read_text(path).decode()).ids, "int32")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not in UTF-8. Save it as UTF-8 text.") from None
    if len(tokens) < 2 * (context + 1):
        raise ValueError(
            f"{path} is too short, at {len(tokens)} tokens. Give a file of {2 * (context + 1)} "
            "tokens or more, or a smaller --context."
        )
    return np.split(tokens, [-max(len(tokens) // 20, context + 1)])


def main(options):
    # Bad input ends the program here, before the other machines come to rely on it.
    try:
        if [options.coordinator, options.processes, options.id].count(None) not in (0, 3):
            raise ValueError("Give --coordinator, --processes and --id together, or none of them.")
        method = jaxdist.diloco(
            sync_every=options.sync_every,
            overlap=options.overlap,
            fragments=options.fragments,
            split_leaves=True,  # the embedding is half the model
            outer_learning_rate=1.0,
            outer_momentum=options.outer_momentum,
            codec=CODECS[options.bits],
            frozen=FROZEN if options.lora else None,
        )
        folder = gpt2.locate(options.model)
        config, params, tokenizer = gpt2.load(folder)
        if options.context > (limit := len(params["wpe.weight"])):
            raise ValueError(f"This model reads {limit} tokens at most. Give a smaller --context.")
        train, held_out = read_tokens(options.text, tokenizer, options.context)
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
    except ValueError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"Cannot use {error.filename}: {error.strerror}. Give another path.")

    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.id,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )

    rate = options.learning_rate or (2e-3 if options.lora else 1e-4)
    tx = optax.adamw(optax.linear_schedule(0, rate, 10))
    if options.lora:
        params = {"base": params, "adapters": gpt2.adapters(params, options.lora)}
        tx = optax.selective_transform(tx, freeze_mask=FROZEN)

    def weights(params):
        return gpt2.adapted(**params) if options.lora else params

    loss = jax.jit(lambda params, batch: gpt2.loss(config, weights(params), batch))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, opt_state, batch):
        updates, opt_state = tx.update(jax.grad(loss)(params, batch), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def windows(tokens, seed):
        rng, size = np.random.default_rng(seed), (options.batch_size, 1)
        starts = rng.integers(len(tokens) - options.context, size=size)
        return tokens[starts + np.arange(options.context + 1)]

    def evaluate(params):
        return np.mean([loss(params, windows(held_out, seed)) for seed in range(8)])

    def report(number, params):
        nonlocal start
        jax.block_until_ready(params)
        seconds = time.perf_counter() - start
        print(f"step {number}, {seconds:.2f} s, held-out loss {evaluate(params):.4f}", flush=True)
        start = time.perf_counter() - seconds  # the clock stands still during evaluation

    params = jax.device_put(params)
    opt_state = tx.init(params)

    link = jaxdist.links.Processes(islands=options.processes or 1)
    with jaxdist.Island(method, link, offload=options.offload) as island:
        params = island.join(params)
        start = time.perf_counter()
        report(0, params)
        for number in range(1, options.steps + 1):
            params, opt_state = step(params, opt_state, windows(train, [island.index, number]))
            if number % options.eval_every == 0 and number < options.steps:
                report(number, params)  # this island's own: center() would wait for the link
            params = island.sync(params)
        params = jax.block_until_ready(island.finish(params))

    seconds, metrics = time.perf_counter() - start, island.metrics()
    # The island's own figure would count the evaluations as work.
    utilisation = 1 - metrics["wait_seconds"] / seconds
    print(
        f"done, {seconds:.2f} s, held-out loss {evaluate(params):.4f}, "
        f"sent {metrics['bytes_sent']:,} bytes, received {metrics['bytes_received']:,} bytes, "
        f"utilisation {utilisation:.1%}"
    )
    if options.save and jax.process_index() == 0:
        gpt2.save(options.save, weights(params), like=folder)


if __name__ == "__main__":
    main(parser.parse_args())
