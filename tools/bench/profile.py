"""llama-bench's profile on the CPU: each op's time and rates, beside the machine's limits."""

from pyllama.backends.costs import Cost, PeakRates
from pyllama.backends.cpu.profile import Profile


def _rate(amount: float, seconds: float, limit: float) -> str:
    return f"{amount / seconds / 1e9:8.1f} {amount / seconds / limit:6.0%}" if amount and seconds else " " * 15


def limits_text(limits: PeakRates) -> str:
    return (
        f"{limits.read_bytes / 1e9:.1f} GB/s read; {limits.byte_multiply_adds / 1e9:.0f} G multiply-adds a second in "
        f"8 bits, and {limits.float_multiply_adds / 1e9:.0f} G in float32"
    )


def profile_table(title: str, profile: Profile, limits: PeakRates, seconds: float, runs: int) -> str:
    """`seconds` is the whole time of the `runs` that the profile covers."""
    costs = dict(sorted(profile.costs().items(), key=lambda item: -item[1].seconds))
    ops = list(costs.values())
    costs["waiting for other threads"] = Cost(max(0.0, profile.native_seconds - sum(cost.seconds for cost in ops)))
    costs["Python"] = Cost(seconds - profile.native_seconds)
    costs["total"] = Cost(seconds, sum(cost.nbytes for cost in ops))
    lines = [
        f"\n{title}. Limits: {limits_text(limits)}.",
        f"{'op':28} {'ms a run':>10} {'share':>6} {'GB/s':>8} {'limit':>6} {'G MA/s':>8} {'limit':>6}",
    ]
    for name, cost in costs.items():
        limit = limits.multiply_adds(cost)
        rates = _rate(cost.nbytes, cost.seconds, limits.read_bytes), _rate(cost.multiply_adds, cost.seconds, limit)
        lines.append(f"{name:28} {1e3 * cost.seconds / runs:10.2f} {cost.seconds / seconds:6.1%} {' '.join(rates)}")
    return "\n".join(line.rstrip() for line in lines)
