"""How far one computation is from another, and how long it takes: the check, the tuner and `verify`."""
