"""The settings that tuning found. They are kept, so that the races can run again without it."""

import json
import pathlib

PATH = pathlib.Path(__file__).with_suffix(".json")


def read():
    return json.loads(PATH.read_text())


def keep(found):
    lines = [f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in (read() | found).items()]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
