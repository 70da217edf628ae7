"""What checksums add to saving and restoring 10⁸ parameters, against Orbax alone."""

import tempfile

import jax
import orbax.checkpoint as ocp
from timing import interleaved, print_table

from jaxdist import checkpoint


def main():
    tree = {str(i): jax.random.normal(jax.random.key(i), (2500, 4000)) for i in range(10)}
    placed = jax.tree.map(lambda x: ocp.ArrayRestoreArgs(sharding=x.sharding), tree)
    with tempfile.TemporaryDirectory() as folder, ocp.PyTreeCheckpointer() as orbax:
        seconds = interleaved(
            {
                ("Save", "Orbax"): lambda: orbax.save(f"{folder}/orbax", tree, force=True),
                ("Save", "jaxdist"): lambda: checkpoint.save(f"{folder}/ours", tree),
                ("Restore", "Orbax"): lambda: orbax.restore(f"{folder}/orbax", restore_args=placed),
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
