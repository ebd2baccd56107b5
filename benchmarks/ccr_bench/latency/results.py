"""What a run of the benchmark found; also the shape of its JSON."""

from dataclasses import dataclass, field

from ccr_bench.latency.timing import Summary


@dataclass
class Row:
    subject: str  # a path or an engine
    batch: int
    contender: str
    is_ours: bool
    on_gpu: bool
    to_host: Summary
    faces_per_second: float
    device: Summary | None = None
    on_gpu_arrays: Summary | None = None
    agreement_db: float | None = None  # with our reference backend, so that all compute the same thing
    speedup: float | None = None  # the fastest baseline's p50 over this one's, on the same kind of device
    device_speedup: float | None = None


@dataclass
class Results:
    machine: dict[str, str]
    paths: list[Row] = field(default_factory=list)
    engines: list[Row] = field(default_factory=list)
    fusion: dict[str, dict[str, Summary]] = field(default_factory=dict)
    startup: dict[str, dict[str, float]] = field(default_factory=dict)
    photo_ms: dict[str, float] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)


def add_speedups(rows: list[Row]) -> None:
    for row in rows:
        rivals = [other for other in rows if not other.is_ours and other.on_gpu == row.on_gpu]
        if rivals:
            row.speedup = min(other.to_host.p50_ms for other in rivals) / row.to_host.p50_ms
        on_device = [other.device.p50_ms for other in rivals if other.device]
        if on_device and row.device:
            row.device_speedup = min(on_device) / row.device.p50_ms
