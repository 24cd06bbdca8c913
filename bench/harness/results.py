"""The results of a run, as they are saved in JSON. Times are in seconds."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .fields import checked

FORMAT_VERSION = 1


@dataclass
class Row:
    """One layer in one configuration."""

    layer: str
    op: str
    config: str
    shape: str  # the layer in full, so that times are reused only for the same one
    groups: int
    flops: int
    floor: float
    seconds: float | None = None
    packing_seconds: float | None = None  # with the weights packed on every call
    error: float | None = None
    algorithm: str = ""
    detail: str = ""
    workspace_bytes: int = 0
    failure: str = ""
    peers: dict[str, float] = field(default_factory=dict)
    peer_failures: dict[str, str] = field(default_factory=dict)
    peer_errors: dict[str, float] = field(default_factory=dict)  # int8: relative to the exact result
    peer_note: str = ""  # how the peers' times depart from the method

    def use_peers_of(self, other: "Row") -> None:
        self.peers, self.peer_errors = other.peers, other.peer_errors
        self.peer_note = other.peer_note or "from an earlier run"

    def check_times(self, place: str) -> None:
        """The reports divide by them."""
        times = {"floor": self.floor, "seconds": self.seconds, "packing_seconds": self.packing_seconds}
        for name, seconds in (times | {f"peers.{peer}": each for peer, each in self.peers.items()}).items():
            if seconds is not None and not 0 < seconds < math.inf:
                raise ValueError(f"{place}.{name} is {seconds}, but must be a positive time")

    @contextmanager
    def noting_failure(self, peer: str = "") -> Iterator[None]:
        """Records an exception as tilefold's failure, or that peer's, so that the run can go on."""
        try:
            yield
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".strip()
            if peer:
                self.peer_failures[peer] = reason
            else:
                self.failure, self.seconds, self.packing_seconds = reason, None, None


@dataclass
class Results:
    command: str
    machine: str
    versions: dict[str, str]
    peak_flops: dict[str, float]  # by precision
    bytes_per_second: float
    skipped: list[str] = field(default_factory=list)  # layers of the suite that the run left out
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        draft = path.with_name(path.name + ".part")
        draft.write_text(json.dumps({"version": FORMAT_VERSION} | asdict(self), indent=1) + "\n", encoding="utf-8")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("version")) != FORMAT_VERSION:
                raise ValueError(f"its version is {version!r}, but must be {FORMAT_VERSION}")
            results: Results = checked(cls, fields)
            for index, row in enumerate(results.rows):
                row.check_times(f"rows[{index}]")
            return results
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} does not hold results of compare.py: {error}") from None
