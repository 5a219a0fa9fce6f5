"""``feedline profile`` and ``feedline check``."""

import time
from typing import Annotated, Any

import typer

import feedline as fl
from feedline.cli.data import Arguments, AsJson, Source, build, is_registered, parse_pairs
from feedline.cli.output import bar, complain, console, counted, print_json, print_table, say
from feedline.core.batch import VALID
from feedline.core.errors import ignoring_warnings, size_text


def profile(
    source: Source,
    arguments: Arguments = None,
    batch_size: Annotated[int, typer.Option(min=1)] = 64,
    workers: Annotated[int | None, typer.Option(help="By default, the loader's choice.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="For each of two measurements.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Measure throughput and each stage's share of the time, and name the bottleneck."""
    from feedline.pipelines.loader.fetch_costs import fetch_costs, supplying
    from feedline.pipelines.loader.whole_batches import batching_of
    from feedline.pipelines.plan.profiling import stage_seconds
    from feedline.pipelines.plan.reading import gains_from_processes
    from feedline.pipelines.plan.tree import code_of

    data = _pipeline(build(source, arguments), "profiled")
    fetching = fetch_costs(data._node, batch_size, seconds)
    with supplying(data._node, batch_size) as supply:
        stages = stage_seconds(data._node, batch_size, seconds, supply)
    stages[:0] = [("fetching", fetching.seconds)] if fetching else []
    total = sum(each for _, each in stages)
    slowest = max(stages, key=lambda pair: pair[1])[0]
    size = None if batching_of(data._node) else batch_size
    loader = data.loader(size, workers=workers, steps=10**9, on_error="skip")
    rate = _throughput(loader, seconds)
    advice = None
    if workers is None and gains_from_processes(code_of(data._node)):
        advice = "Your own code runs in the training loop. With processes=True it is read ahead."
    if loader.skipped:
        complain(f"Warning: {counted(loader.skipped, 'sample')} failed, and had to be skipped.")
    if as_json:
        rows: Any = [{"name": n, "seconds_per_sample": s, "share": s / total} for n, s in stages]
        found = {"samples_per_second": rate, "stages": rows, "bottleneck": slowest}
        return print_json(found | {"fetching": fetching and fetching._asdict(), "advice": advice})
    rows = [
        [name, f"{each * 1e6:,.2f}", f"{each / total:.0%}", bar(each / total)]
        for name, each in stages
    ]
    print_table(rows, "Stage", ">µs a sample", ">Share", "")
    console.print()
    say(f"The loader gives {rate:,.0f} samples a second. The bottleneck is {slowest}.")
    if fetching:
        say(
            f"By itself, fetching gives {1 / fetching.seconds:,.0f} samples a second, with "
            f"{size_text(fetching.fetched_bytes)} and {fetching.requests:.2g} requests for each. "
            "It runs beside the other stages."
        )
    if advice:
        say(advice)


def _throughput(loader: "fl.Loader", seconds: float) -> float:
    with loader, ignoring_warnings(fl.FeedlineWarning):  # This loop does nothing but wait.
        batches, count = iter(loader), 0
        next(batches)
        began = time.perf_counter()
        while not count or time.perf_counter() - began < seconds:
            count += len(next(batches)[VALID])
        return count / (time.perf_counter() - began)


def check(source: Source, arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Check that a source, or a whole recipe, gives the same samples however it is read."""
    from feedline.testing import Skipped, source_findings

    data = _pipeline(build(source, arguments), "checked")
    findings = (
        source_findings(source, parse_pairs(arguments))
        if is_registered(source)
        else source_findings(data, {})
    )
    failures = {name: each for name, each in findings.items() if isinstance(each, str)}
    skipped = {name: each.reason for name, each in findings.items() if isinstance(each, Skipped)}
    if as_json:
        checks = dict.fromkeys(findings) | failures
        print_json({"passed": not failures, "checks": checks, "skipped": skipped})
    else:
        rows = {name: ["ok", name, ""] for name in findings}
        rows |= {name: ["FAILED", name, fault] for name, fault in failures.items()}
        rows |= {name: ["skipped", name, reason] for name, reason in skipped.items()}
        print_table(list(rows.values()))
        unrun = f", and {len(skipped)} did not run" if skipped else ""
        say(f"{len(failures) or 'None'} of {counted(len(findings), 'check')} failed{unrun}.")
    raise typer.Exit(bool(failures))


def _pipeline(data: Any, done: str) -> "fl.Pipeline":
    if not isinstance(data, fl.Pipeline):
        raise fl.UsageError(
            f"a stream has no positions, so it cannot be {done}. Write it to shards."
        )
    return data
