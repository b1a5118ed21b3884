"""Installs rankstack from the attached bundle, and predicts offline within the time limit."""

# %%
INPUT = "/kaggle/input"
OUTPUT = "/kaggle/working"
BUNDLE = ""  # each of these three is a handle of something attached, or a path
DATA = ""
MODELS: dict[str, str] = {}  # by stage, where the bundle holds no copy
SUBMISSION = ""
HOURS = 9.0
OVERRIDES: list[str] = []  # as for `rankstack predict`, such as "stages.rerank.depth=10"
REHEARSE = False  # when the notebook is saved, also score as many training queries as the hidden test has
HIDDEN_QUERIES = 0
VERIFY = True  # when the notebook is saved, first check each model on the probes that were scored at export
PYTHON: str | None = None  # the version that the wheels are for
OWN_ENVIRONMENT = False  # vLLM brings its own torch, so it must not see the image's packages

# %%
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

started = time.monotonic()
is_being_saved = not os.environ.get("KAGGLE_IS_COMPETITION_RERUN")
version = sysconfig.get_python_version()
if PYTHON not in (None, version):
    raise RuntimeError(f"The wheels are for Python {PYTHON}, but this is {version}. Export with --python {version}.")
home = Path(tempfile.mkdtemp(prefix="rankstack-"))


def attached(handle: str) -> Path:
    """Kaggle mounts an input either under its kind and owner, or under its bare name."""
    places = [f"{kind}/{handle}" for kind in ("competitions", "datasets", "models")] + [handle.split("/", 1)[-1]]
    for place in [handle] if handle.startswith("/") else [*places, *map(str.lower, places)]:
        if Path(INPUT, place).exists():
            return Path(INPUT, place)
    raise FileNotFoundError(f"{handle} is not attached to this notebook.")


def run(*command: object) -> int:
    programs = f"{home / 'bin'}:{os.environ['PATH']}"  # vLLM's wheels bring ninja, which it looks for there
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": "", "PATH": programs}
    environment["JAX_PLATFORMS"] = "cpu"  # bm25s starts the image's JAX, which would take 75% of a GPU's memory
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
    return process.returncode


# %%
bundle = attached(BUNDLE)
venv.create(home, symlinks=True)
python = home / "bin" / "python"
if not OWN_ENVIRONMENT:  # the image's packages come after the bundle's, and are never changed
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    (packages / "image.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
# Export has resolved the dependencies. Offline, pip would give up on any conflict among the image's own packages.
install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", "--no-compile", "-q"]
if run(*install, "--ignore-installed", *(bundle / "wheels").glob("*.whl")):
    raise RuntimeError("The bundle's wheels couldn't be installed. See pip's message above.")
if run(*install, "--requirement", bundle / "wheels" / "requirements.txt"):
    raise RuntimeError("Neither the bundle nor the image has what pip names above. Add its wheel to the bundle.")

# %%
gpus = subprocess.getoutput("nvidia-smi -L").count("UUID: GPU-") if shutil.which("nvidia-smi") else 0
rankstack = [python, "-P", "-m", "rankstack"]
settings = ["profile=kaggle-t4", f"runtime.processes={gpus}"] if gpus else []
settings += [f"stages.{stage}.backbone.model={attached(handle)}" for stage, handle in MODELS.items()]
# The scored run has the same models and machine, and better uses for its time.
if VERIFY and is_being_saved and run(*rankstack, "verify", bundle, *settings, *OVERRIDES):
    raise RuntimeError("The bundle doesn't score here as it did at export; see above. To go on, set VERIFY = False.")

# %%
predict = [*rankstack, "predict", bundle, f"data={attached(DATA)}", f"cache={home / 'cache'}", *settings]


def within_the_limit(output: Path, *overrides: str) -> int:
    seconds = HOURS * 3600 - (time.monotonic() - started)
    return run(*predict, f"time_budget={seconds:.0f}", *OVERRIDES, *overrides, "--output", output)


submission = Path(OUTPUT, SUBMISSION)
submission.unlink(missing_ok=True)
if within_the_limit(submission):
    if not submission.exists():
        raise RuntimeError("Prediction failed before any stage had finished. See the error above.")
    print(
        "!" * 100, "A STAGE FAILED. The submission comes from an earlier stage.", "!" * 100, sep="\n", file=sys.stderr
    )
if REHEARSE and is_being_saved:
    within_the_limit(home / SUBMISSION, f"rehearse={HIDDEN_QUERIES}")
