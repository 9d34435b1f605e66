from hypothesis import HealthCheck, Phase, settings


def seeded(examples):
    """The same examples on every run. Shrinking is off, since each try would compile a graph."""
    return settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=examples,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
