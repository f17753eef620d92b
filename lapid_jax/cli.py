"""The `lapid` command: arguments in, one call out. Heavy imports wait until a command needs them."""

import argparse
import contextlib
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import lapid_jax
from lapid_jax.configs import NAMED
from lapid_jax.errors import Stopped, UnknownName, UserError
from lapid_jax.papers import TABLES
from lapid_jax.presets import PRESETS
from lapid_jax.records import Results
from lapid_jax.text import printable

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_KEY_PREFIX = "--config."
_KEYS_HELP = (
    "Any config key can be set with --config.KEY=VALUE, such as --config.episode.shots=5. "
    "`lapid config` lists a run's keys with their meanings, and `lapid config --all` every key."
)


def _print_results(results: Results) -> None:
    from lapid_jax.report.summary import describe
    from lapid_jax.training import runtime

    if runtime.is_leader():
        print(describe(results))


def _resolve(args: argparse.Namespace) -> tuple["ConfigDict", Path]:
    """The config that the arguments give, and its usual run folder."""
    from lapid_jax import run_folder
    from lapid_jax.bucket import in_bucket, opened
    from lapid_jax.config import load_config, override

    file = Path(args.config)
    if file.suffix != ".json":
        usual = Path("runs", "-".join([file.stem, *args.preset]))
        return load_config(args.config, args.changes, args.preset), usual
    with opened(file.parent) as folder:
        stored = run_folder.from_stored_form(run_folder.read_json(folder.path / file.name), file)
        resumable = in_bucket(file) or (folder.path / run_folder.CHECKPOINTS).exists()
    if stored.code:
        raise UserError(f"{file} came from a Python file with code of its own; give that file as --config")
    workdir = file.parent if resumable else Path("runs", file.absolute().parent.name)
    return override(stored, args.changes, args.preset), workdir


def _train(args: argparse.Namespace) -> None:
    from lapid_jax.training import train

    config, usual_workdir = _resolve(args)
    _print_results(train(config, args.workdir or usual_workdir))


def _config(args: argparse.Namespace) -> None:
    from lapid_jax.report import keys

    config, _ = _resolve(args)
    print(keys.reference() if args.all else keys.listing(config))


@contextlib.contextmanager
def _definitions(file: str | None) -> Iterator[dict[str, str]]:
    """Runs the config file that defines a run's own pieces. A run never names it, so opening one runs no code."""
    from lapid_jax.config import load_config

    if file is not None and not file.endswith(".py"):
        raise UserError("here --config takes the Python file that defines the run's own rule, model or data")
    try:
        yield {"code": load_config(file).code} if file else {}
    except UnknownName as error:
        if file:
            raise
        raise UserError(f"{error} If a config file of yours defines it, add --config FILE.py") from error


def _evaluate(args: argparse.Namespace) -> None:
    from lapid_jax.training import evaluate

    with _definitions(args.config) as code:
        _print_results(evaluate(args.run, code | args.changes, args.preset))


def _export(args: argparse.Namespace) -> None:
    from lapid_jax.training import export

    export(args.run, args.output)


def _prepare(args: argparse.Namespace) -> None:
    from lapid_jax.config import load_config
    from lapid_jax.data.images import Pixels
    from lapid_jax.data.sources import source_of

    config = load_config(args.name, args.changes | ({"data.path": args.source} if args.source else {}))
    for name, split in source_of(config).prepare(Pixels.read(config).shape).items():
        print(f"{name}: {len(split.names)} classes, {len(split.images)} images")


def _predict(args: argparse.Namespace) -> None:
    from lapid_jax.predict.command import Options, predict

    with _definitions(args.config):
        predict(args.inputs, Options(*(getattr(args, name) for name in Options._fields)))


def _sort(args: argparse.Namespace) -> None:
    from lapid_jax.predict.sorting import sort

    sort(args.table, args.folder)


def _report(args: argparse.Namespace) -> None:
    from lapid_jax.report import report

    print(report(args.runs, args.output, args.against))


def _reproduce(args: argparse.Namespace) -> None:
    from lapid_jax.reproduce import Options, reproduce

    if not all("=" in item for item in args.data):
        raise UserError("--data takes NAME=PATH, such as cifar_fs=cifar-100-binary.tar.gz")
    paths = dict(item.partition("=")[::2] for item in args.data)
    options = Options(args.workdir, paths, args.seeds, args.preset, args.changes, args.only, args.quick)
    reproduce(args.table, options, args.dry_run)


def _check(args: argparse.Namespace) -> None:
    from lapid_jax.check import check

    check(args.output, args.quick)


def _repeatable(parser: argparse.ArgumentParser, option: str, metavar: str, summary: str) -> None:
    parser.add_argument(option, action="append", default=[], metavar=metavar, help=f"repeatable: {summary}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lapid", description=lapid_jax.__doc__)
    parser.add_argument("--version", action="version", version=lapid_jax.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        function: Callable[[argparse.Namespace], None], summary: str, keys: bool = False
    ) -> argparse.ArgumentParser:
        name, epilog = function.__name__.lstrip("_"), _KEYS_HELP if keys else None
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.set_defaults(function=function, takes_keys=keys)
        return sub

    train = command(_train, "meta-train and score a model; the same command resumes", keys=True)
    config = command(_config, "print the settings that `lapid train` would run with", keys=True)
    config.add_argument("--all", action="store_true", help="describe every key of every run, as Markdown")
    for sub in (train, config):
        choices = f"{', '.join(NAMED)}, a Python file, or a run's config.json"
        sub.add_argument("--config", default="glyphs", metavar="NAME_OR_FILE", help=choices)
    train.add_argument(
        "--workdir", metavar="DIR", help="the run folder, here or in gs:// (default: runs/NAME)"
    )
    evaluate = command(_evaluate, "score a trained run, with other settings or data if you like", keys=True)
    evaluate.add_argument("run", metavar="RUN", help="a run folder or an exported file")
    reproduce = command(
        _reproduce, "run a table of the LA-PID paper, or ModGrad's supplement, then report", keys=True
    )
    reproduce.add_argument("table", choices=TABLES)
    reproduce.add_argument(
        "--workdir", type=Path, default=Path("runs/paper"), metavar="DIR", help="default: %(default)s"
    )
    _repeatable(reproduce, "--data", "NAME=PATH", "not needed after `lapid prepare`")
    reproduce.add_argument("--seeds", type=int, default=1, metavar="N", help="runs of each cell")
    _repeatable(reproduce, "--only", "TEXT", "just the jobs whose name has each text")
    reproduce.add_argument("--dry-run", action="store_true", help="list the commands")
    reproduce.add_argument("--quick", action="store_true", help="run every job on tiny data")
    for sub in (train, config, evaluate, reproduce):
        _repeatable(sub, "--preset", "NAME", ", ".join(PRESETS))

    predict = command(_predict, "classify images from a few examples of each class")
    predict.usage = "lapid predict [MODEL] [--support FOLDER_OR_CSV] [options] IMAGE_OR_FOLDER ..."
    predict.add_argument(
        "inputs",
        nargs="*",
        type=Path,
        metavar="IMAGE_OR_FOLDER",
        help="the first may be a run, an exported file or a saved classifier",
    )
    predict.add_argument(
        "--support",
        default=[],
        action="append",
        type=Path,
        metavar="FOLDER_OR_CSV",
        help="repeatable: a folder or archive of class folders, or a list of files and labels",
    )
    predict.add_argument(
        "--class-depth",
        type=int,
        choices=range(33),
        default=0,
        metavar="N",
        help="how deep the class folders lie",
    )
    predict.add_argument(
        "--weights",
        metavar="NAME_OR_FOLDER",
        help="pretrained weights (default: facebook/dinov2-small)",
    )
    predict.add_argument("--output", type=Path, metavar="FILE.csv", help="write a CSV in place of the table")
    predict.add_argument(
        "--sheet", type=Path, metavar="FILE.png", help="draw the least certain images with their labels"
    )
    predict.add_argument(
        "--none-below",
        type=float,
        default=-math.inf,
        metavar="MATCH",
        help="give no label to an image that matches less well; the examples themselves match by about 1",
    )
    predict.add_argument(
        "--save",
        type=Path,
        metavar="FILE.safetensors",
        help="keep the classifier, which then needs no --support",
    )
    sort = command(_sort, "copy images into a folder for each label, and replace nothing")
    sort.add_argument(
        "table", type=Path, metavar="FILE.csv", help="from `lapid predict --output`, or your own"
    )
    sort.add_argument("folder", type=Path, metavar="FOLDER")

    for sub in (evaluate, predict):
        sub.add_argument(
            "--config", metavar="FILE.py", help="the file that defines the run's own pieces, if any"
        )

    report = command(_report, "compare runs in tables and figures")
    report.add_argument("runs", nargs="+", type=Path, metavar="DIR", help="run folders, or folders of them")
    report.add_argument("--output", type=Path, metavar="DIR", help="default: report, inside the first DIR")
    report.add_argument(
        "--against", metavar="RUN", help="give paired differences from this run (default: the first)"
    )

    export = command(_export, "write a run's best model as one file")
    export.add_argument("run", metavar="RUN")
    export.add_argument("output", metavar="FILE.safetensors")

    check = command(_check, "test this machine, and time the ways of computing on it")
    check.add_argument(
        "--output",
        type=Path,
        default=Path("lapid-check.json"),
        metavar="FILE.json",
        help="default: %(default)s",
    )
    check.add_argument("--quick", action="store_true", help="time tiny tasks, and only two ways")

    prepare = command(_prepare, "download or read a data set, so that training needs no data.path", keys=True)
    prepare.add_argument("name", metavar="NAME", help=", ".join(NAMED))
    prepare.add_argument("--source", metavar="PATH", default="", help="a copy that you have already")
    return parser


def _split_keys(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes `--config.KEY=VALUE` and `--config.KEY VALUE` out of the arguments."""
    rest, changes, remaining = [], {}, iter(arguments)
    for argument in remaining:
        if argument.startswith(_KEY_PREFIX):
            key, equals, value = argument.removeprefix(_KEY_PREFIX).partition("=")
            changes[key] = value if equals else next(remaining, "--")
            if not equals and changes[key].startswith("--"):
                raise UserError(f"{argument} needs a value, as in {argument}=VALUE")
        else:
            rest.append(argument)
    return rest, changes


def _stop(number: int, frame: object) -> None:
    """Unwinds as Ctrl-C does, so that no draft or temporary file stays."""
    raise Stopped(number)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    logger, handler = logging.getLogger(lapid_jax.__name__), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    stops = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    usual = {
        number: signal.signal(number, _stop) for number in stops if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        rest, changes = _split_keys(sys.argv[1:] if arguments is None else arguments)
        parser = _parser()
        args, extra = parser.parse_known_args(rest, argparse.Namespace(changes=changes))
        # argparse stops collecting positionals at the first option, as in `predict RUN --support DIR IMAGE`.
        if args.function is _predict and not any(item.startswith("-") for item in extra):
            args.inputs += map(Path, extra)
        elif extra:
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        if changes and not args.takes_keys:
            raise UserError("this command takes no --config.KEY")
        args.function(args)
    except BrokenPipeError:  # As in `lapid predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"lapid: error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(f"lapid: {str(stop) or 'interrupted'}", file=sys.stderr)
        status = 128 + getattr(stop, "signal_number", 2)
        if os.environ.get("LAPID_DISTRIBUTED") == "1" and type(stop) in (Stopped, KeyboardInterrupt):
            # Outside training's loop the others may be waiting for this process, and JAX's exit would wait for them.
            os._exit(status)
        return status
    finally:
        for number, handler_before in usual.items():
            signal.signal(number, handler_before)
        logger.removeHandler(handler)
        logger.propagate = True
    return 0
