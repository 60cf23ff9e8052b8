"""`chalkrl ppo`: a script's own `main`, with what a long run needs around its `train`."""

import contextlib
import dataclasses
import inspect
import itertools
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from . import RunError
from .curve import Curve
from .events import EventLog
from .experts import accept_any_run
from .imports import allow
from .resuming import Checkpoints, check_unchanged, holding
from .runs import Run
from .scripts import load_file
from .warm_start import WarmStart, gentle_defaults


@dataclass
class Options:
    """What chalkrl adds to the eight scripts and their copies."""

    resume: bool = False  # start the run in --run-dir, or go on from its last checkpoint
    init_from: Path | None = None  # a run folder whose policy training starts from
    eval_every: int | None = None  # steps between scores; the best policy is kept too
    curve_episodes: int = 16  # episodes for each of those scores
    expert_script: Path | None = None  # your edited copy of a script, if one trained the --expert
    compile: bool = False  # faster steps after some seconds of compiling; needs a C++ compiler
    tensorboard: bool = False  # write live events into the run folder

    def __post_init__(self) -> None:
        if self.curve_episodes < 1 or self.eval_every is not None and self.eval_every < 1:
            raise RunError("--eval-every and --curve-episodes must be 1 or more")

    @classmethod
    def split(cls, script: Any, settings: dict[str, Any]) -> tuple[Any, Options]:
        """The script's Args and these options, from one dict of flags."""
        ours = {key: x for key, x in settings.items() if key in cls.__dataclass_fields__}
        ours |= {key: Path(ours[key]) for key in ("init_from", "expert_script") if ours.get(key)}
        options, theirs = cls(**ours), {key: x for key, x in settings.items() if key not in ours}
        defaults = gentle_defaults(script.Args(), options.init_from) if options.init_from else {}
        return script.Args(**defaults | theirs), options

    def recorded(self) -> dict[str, Any]:
        """Those that shape a run's results, as its config has them."""
        kept = {key: x for key, x in vars(self).items() if key not in ("resume", "tensorboard")}
        return json.loads(json.dumps(kept, default=str))


def has_checkpoints(script: Any) -> bool:
    return "checkpoint" in inspect.signature(script.train).parameters


def parse(script: Any, words: list[str], program: str) -> tuple[Any, Options]:
    """The script's flags and ours. A warm start changes the defaults, so it takes a second look."""

    def look(defaults: Any) -> tuple[Any, Options]:
        fields = [("script", script.Args), ("chalkrl", Options)]
        both: Any = dataclasses.make_dataclass("Both", fields)
        flags = tyro.cli(
            both,
            args=words,
            prog=program,
            description=script.Args.__doc__,
            default=both(defaults, Options()),
            config=(tyro.conf.OmitArgPrefixes,),
        )
        return flags.script, flags.chalkrl

    args, options = look(script.Args())
    if options.init_from:
        return look(script.Args(**gentle_defaults(script.Args(), options.init_from)))
    return args, options


def train_command(path: Path, words: list[str]) -> None:
    script = load_file(path)
    args, options = parse(script, words, f"chalkrl {path.stem}")
    if options.resume and not args.run_dir:
        raise RunError("--resume needs --run-dir")
    with holding(Path(args.run_dir), wait=False) if options.resume else contextlib.nullcontext():
        train(script, args, options)


def check_options(script: Any, options: Options) -> None:
    is_used = options.resume or options.init_from or options.eval_every or options.compile
    if is_used and not has_checkpoints(script):
        flags = "--resume, --init-from, --eval-every and --compile"
        raise RunError(f"{flags} need one of the eight scripts, whose train takes a checkpoint")


def train(script: Any, args: Any, options: Options, check_inputs: Callable = lambda: None) -> None:
    """Run a script that was loaded for this run alone.

    `check_inputs` is called once the run has read its inputs, and before it writes anything.
    """
    allow(vars(args))
    check_options(script, options)
    if options.resume and Path(args.run_dir, "config.json").exists():
        run = Run.open(args.run_dir)
        settings = options.recorded() if "tools" in run.config else {}
        check_unchanged(run, Path(script.__file__), vars(args) | settings)
        if run.finished:
            (run.folder / "checkpoint.pt").unlink(missing_ok=True)
            print(f"{run.folder} has finished already")
            return
    if getattr(args, "expert", None) and Path(args.expert).is_dir():
        accept_any_run(script, args, options.expert_script)
    LongRun(script, args, options, check_inputs).main()


class LongRun:
    """Stands between a script's `train` and its run folder, by replacing a few of its functions."""

    def __init__(self, script: Any, args: Any, options: Options, check_inputs: Callable) -> None:
        self.script, self.args, self.options = script, args, options
        self.check_inputs = check_inputs
        self.state: dict[str, Any] = {}
        self.events: EventLog | None = None
        self.warm = WarmStart(options.init_from, script, args) if options.init_from else None
        self.curve = Curve(script, args, options.eval_every or 0, options.curve_episodes)
        self.saves = Checkpoints(Path(args.run_dir)) if options.resume else None
        self.earlier = self.saves.progress if self.saves else {}
        if options.tensorboard:
            import pandas, tensorboard  # noqa: E401, F401, I001  (Miss them now, and not later.)

    def main(self) -> None:
        script = self.script
        if self.options.compile:
            from .compiling import compile_script  # Its imports take seconds.

            compile_script(script, self.args)
        self.replace("new_run_folder", self.open_folder)
        self.replace("follow", self.follow)
        if has_checkpoints(script):
            self.replace("train", lambda train, *a, **k: train(*a, **k, checkpoint=self.checkpoint))
            self.replace("run", self.run)
        if self.earlier:
            self.replace("seed_globals", self.seed_anew)
        try:
            script.main(self.args)
        finally:
            if self.events:
                self.events.catch_up()
        if self.saves:
            self.saves.path.unlink()

    def replace(self, name: str, method: Callable) -> None:
        """From now on the script calls `method`, which gets the script's own function first."""
        original = getattr(self.script, name)
        setattr(self.script, name, lambda *given, **named: method(original, *given, **named))

    def seed_anew(self, seed_globals: Callable, args: Any, purpose: str) -> int:
        """A resumed run must not play its first episodes again."""
        step = self.earlier["metrics"]["step"]
        return seed_globals(args, f"training from {step}" if purpose == "training" else purpose)

    def open_folder(self, new_run_folder: Callable, name: str, args: Any) -> Path:
        self.check_inputs()
        self.folder = Path(args.run_dir) if self.earlier else new_run_folder(name, args)
        if not self.earlier:
            added: dict[str, Any] = {"tools": self.options.recorded()}
            added |= {"warm_start": self.warm.choices()} if self.warm else {}
            config = Run.open(self.folder).config
            self.script.save_json(self.folder / "config.json", config | added)
        if self.options.tensorboard:
            self.events = EventLog(Run.open(self.folder), self.folder / "events")
        return self.folder

    def checkpoint(self, **state: Any) -> int:
        self.state = state
        if self.warm:
            self.warm.apply(state)
        step = self.saves.restore(state) if self.saves else 0
        if self.warm:
            self.warm.step = step
        if step and self.curve.every:
            self.curve.take_up(Path(self.args.run_dir), step)
        return step

    def run(
        self, run: Callable, name: str, args: Any, reports: Any, total: int, judge: Any
    ) -> None:
        self.judge = judge
        run(name, args, reports, total, judge)

    def follow(self, follow: Callable, name: str, args: Any, reports: Any, *rest: Any) -> Any:
        return follow(name, args, self.watched(reports), *rest)

    def watched(self, reports: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
        """The same reports, with scores added. The script writes each before this goes on."""
        rows, earlier = self.earlier.get("rows", 0), self.earlier.get("metrics", {"seconds": 0})
        start, shown = time.perf_counter() - earlier["seconds"], 0.0
        with contextlib.closing(reports):
            first = list(itertools.islice(reports, 1))
            if rows:
                yield self.state["policy"], earlier
            for rows, (policy, metrics) in enumerate(itertools.chain(first, reports), rows + 1):  # noqa: B020
                paused = time.perf_counter()
                if self.curve.every:
                    metrics = metrics | self.curve.measure(policy, metrics["step"], self.judge)
                metrics = metrics | {"seconds": paused - start}
                start += time.perf_counter() - paused  # Scoring is not training.
                yield policy, metrics
                if self.warm:
                    self.warm.step = metrics["step"]
                if self.curve.every:
                    self.curve.keep_if_best(self.folder, policy, metrics)
                if self.saves:
                    self.saves.offer(self.state, metrics, rows)
                if self.events and paused > shown + max(1, metrics["seconds"] / 100):
                    self.events.catch_up()
                    shown = time.perf_counter()
