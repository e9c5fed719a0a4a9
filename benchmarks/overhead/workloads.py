"""The requests that every contender gets."""

from dataclasses import dataclass, replace

from benchmarks.overhead.chat import Chat, Habit

WARM_UP_TURNS = 5
FRESH = 2  # a question and its reply, in a new conversation every time


@dataclass(frozen=True)
class Workload:
    messages: int
    turns: int  # measured, in each lane
    lanes: int = 1  # conversations
    streamed: bool = False
    pause_ms: int = 0  # paced lanes run side by side; the others one request at a time
    named: bool = True
    habit: Habit = Habit.PLAIN
    images: int = 0  # of a megabyte each, at the start. They fit the window, so they are forwarded every time

    @property
    def name(self) -> str:
        manner = "paced stream" if self.pause_ms else "streamed" if self.streamed else ""
        pictures = f"{self.images} of them with an image" if self.images else ""
        words = [f"{self.messages:,}", manner, "" if self.named else "no ID", self.habit, pictures]
        return ", ".join(filter(None, words))

    @property
    def overflows(self) -> bool:
        return self.messages > FRESH and not self.images

    @property
    def warm_up(self) -> int:
        return min(WARM_UP_TURNS, self.turns // 2 + 1)

    def chats(self, lane: int) -> list[Chat]:
        """One for each turn. A growing conversation passes `messages` halfway through the measured turns."""
        name, turns = f"{self.name}-{lane}".replace(",", "").replace(" ", "-"), self.warm_up + self.turns
        if self.messages == FRESH:
            return [Chat(f"{name}-{turn}", named=self.named) for turn in range(turns)]
        past = self.messages - self.turns - 2 * (self.warm_up + self.images)
        return [Chat(name, past, self.named, habit=self.habit, images=self.images)] * turns


@dataclass(frozen=True)
class Schedule:
    workloads: tuple[Workload, ...]
    crowds: tuple[Workload, ...]  # for throughput: `turns` is unused, since each runs for `crowd_seconds`
    crowd_seconds: float
    residents: Workload  # for memory: each brings its history and takes one turn


CONNECTIONS = 64
FULL = Schedule(
    workloads=(
        Workload(FRESH, 300),
        Workload(600, 100, lanes=2),
        Workload(600, 100, named=False),
        Workload(600, 100, habit=Habit.ALTERS),
        Workload(600, 100, habit=Habit.REGENERATES),
        Workload(600, 100, habit=Habit.AGENT),
        Workload(4000, 100),
        Workload(6000, 100),
        Workload(60, 25, images=1),
        Workload(60, 25, images=10),
        Workload(FRESH, 30, streamed=True),
        Workload(600, 30, streamed=True),
        Workload(4000, 30, streamed=True),
        Workload(FRESH, 3, lanes=4, streamed=True, pause_ms=5),
    ),
    crowds=tuple(Workload(messages, 0, CONNECTIONS) for messages in (FRESH, 600, 4000)),
    crowd_seconds=3,
    residents=Workload(200, 1, lanes=1000),
)
QUICK = Schedule(
    workloads=tuple(replace(w, turns=max(w.turns // 4, 1), lanes=w.lanes if w.pause_ms else 1) for w in FULL.workloads),
    crowds=FULL.crowds[:2],
    crowd_seconds=1,
    residents=replace(FULL.residents, lanes=50),
)
