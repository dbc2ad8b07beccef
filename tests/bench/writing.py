"""rolloutd beside its peers: two producer processes each, on the same rollouts, in turns."""

from tests.bench import rounds
from tests.bench.rollouts import DATA

SECONDS = 3

CONTENDERS = {
    "rolloutd": rounds.of_rolloutd,
    "rolloutd, sparse": lambda job: rounds.of_rolloutd(job, "--new-obs", "sparse"),
    "JsonWriter": lambda job: rounds.of_file_writer(job | {"contender": "json_writer"}),
    "pyarrow": lambda job: rounds.of_file_writer(job | {"contender": "pyarrow"}),
    "Minari": lambda job: rounds.of_file_writer(job | {"contender": "minari"}),
    "Reverb": lambda job: rounds.of_reverb(job | {"contender": "reverb"}),
}
# The file writers take only batches.
_STEP_TAKERS = ("rolloutd", "Reverb")
_FIGURES = {
    "rate": ("samples/s", ",.0f"),
    "producer_us": ("producer µs", ".2f"),
    "server_us": ("server µs", ".2f"),
    "producer_mb": ("producer MB", ",.0f"),
    "server_mb": ("server MB", ",.0f"),
    "bytes": ("bytes a sample", ",.0f"),
}


def main(count, data=tuple(DATA), contenders=tuple(CONTENDERS)):
    print("| data | writer |", " | ".join(title for title, _ in _FIGURES.values()), "| slowest, fastest |")
    print("| --- " * (len(_FIGURES) + 3) + "|")
    for name in data:
        chosen = [contender for contender in contenders if name != "steps" or contender in _STEP_TAKERS]
        turns = [{c: CONTENDERS[c]({"data": name, "seconds": SECONDS}) for c in chosen} for _ in range(count)]
        for contender in chosen:
            figures = rounds.medians([turn[contender] for turn in turns])
            cells = [format(figures[key], form) if key in figures else "" for key, (_, form) in _FIGURES.items()]
            rates = [turn[contender]["rate"] for turn in turns]
            title = DATA[name].title if contender == chosen[0] else ""
            print(f"| {title} | {contender} | {' | '.join(cells)} | {min(rates):,.0f}, {max(rates):,.0f} |", flush=True)
