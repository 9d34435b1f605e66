"""The chips that can be simulated."""

# What CANN calls each: Atlas 300I Duo, Atlas A2, Atlas A3, Ascend 950, and an A3 that mindiesd 3.1.0 does not know.
SOC_NAMES = {
    "duo": "Ascend310P3",
    "a2": "Ascend910B3",
    "a3": "Ascend910_9382",
    "a5": "Ascend950PR_9579",
    "a3-256": "Ascend910_9363",
}
FAMILIES = ("duo", "a2", "a3", "a5")
DEFAULT_CHIP = "a2"
SOC_VARIABLE = "SIMULATED_ASCEND_SOC"  # read by runtime.c


def family(soc_name: str) -> str:
    return next(chip for chip, name in SOC_NAMES.items() if name == soc_name).partition("-")[0]
