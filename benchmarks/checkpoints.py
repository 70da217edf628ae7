"""What checksums add to saving and restoring 10⁸ parameters, against Orbax alone."""

import itertools
import tempfile

import jax
import orbax.checkpoint as ocp
from timing import interleaved, print_table

from jaxdist import checkpoint


def main():
    tree = {str(i): jax.random.normal(jax.random.key(i), (2500, 4000)) for i in range(10)}
    placed = jax.tree.map(lambda x: ocp.ArrayRestoreArgs(sharding=x.sharding), tree)
    numbers = itertools.count()
    # Like jaxdist, Orbax's manager deletes the last checkpoint once the new one is whole.
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    saving, restoring = ocp.args.PyTreeSave(tree), ocp.args.PyTreeRestore(restore_args=placed)
    with (
        tempfile.TemporaryDirectory() as folder,
        ocp.CheckpointManager(f"{folder}/orbax", options=options) as orbax,
    ):
        seconds = interleaved(
            {
                ("Save", "Orbax"): lambda: orbax.save(next(numbers), args=saving),
                ("Restore", "Orbax"): lambda: orbax.restore(None, args=restoring),
                ("Save", "jaxdist"): lambda: checkpoint.save(f"{folder}/ours", tree),
                ("Restore", "jaxdist"): lambda: checkpoint.restore(f"{folder}/ours", tree),
            },
            rounds=11,
        )
    rows = []
    for action in ("Save", "Restore"):
        ours, theirs = seconds[action, "jaxdist"], seconds[action, "Orbax"]
        rows.append([action, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}×"])
    print_table("checkpoints", ["Seconds", "jaxdist", "Orbax alone", "Ratio"], rows)


if __name__ == "__main__":
    main()
