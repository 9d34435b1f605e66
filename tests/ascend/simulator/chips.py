"""The chips that can be simulated."""

# What `get_soc_version` reports: Atlas 300I Duo (310P), Atlas A2, Atlas A3 and Ascend 950.
SOC_VERSIONS = {"duo": 202, "a2": 222, "a3": 253, "a5": 260}
DEFAULT_CHIP = "a2"
CHIP_VARIABLE = "SIMULATED_ASCEND_CHIP"
