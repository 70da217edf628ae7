"""Every case, by its archive's name. A case that has an archive must never change."""

from fit_cases import FIT_CASES
from object_cases import OBJECT_CASES
from state_cases import STATE_CASES

CASES = {**FIT_CASES, **STATE_CASES, **OBJECT_CASES}
