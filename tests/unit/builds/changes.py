"""Changes between two runs of a program, which must or must not have its value built again.

Each program has a function `load`. An edit is a file, a text in it and another for that, or else a
variable, a command or a working folder.
"""

from typing import NamedTuple


class Change(NamedTuple):
    program: str
    edit: tuple
    reason: str = ""  # that the second build must give. Empty if there must be none.
    files: dict = {}  # noqa: RUF012
    call: str = "load()"
    options: str = ""


def main(old, new):
    return "main.py", old, new


def helpers(old, new):
    return "helpers.py", old, new


DATA = {"data.csv": "a\n1\n"}
EDIT_DATA = "data.csv", "1", "2"
FOLDER = {"images/a/1.txt": "1", "images/b/2.txt": "2"}
HELPERS = {
    "helpers.py": """
        SCALE = 2

        def inner(x):
            return x * SCALE

        def preprocess(x):
            return inner(x) + 1

        def unused():
            return 7

        class Model:
            depth = 3

            def __init__(self, width=4):
                self.width = width

            def size(self):
                return self.width * self.depth + 0

            @property
            def area(self):
                return self.width**2

            @staticmethod
            def make():
                return 11
    """
}
LIBRARY = {
    "site-packages/lib/__init__.py": "def f(): return 1\n",
    "site-packages/lib-1.0.dist-info/METADATA": "Name: lib\nVersion: 1.0\nRequires-Dist: base\n",
    "site-packages/base/__init__.py": "",
    "site-packages/base-3.0.dist-info/METADATA": "Name: base\nVersion: 3.0\n",
    "site-packages/other-5.0.dist-info/METADATA": "Name: other\nVersion: 5.0\n",
}
UPGRADE = "site-packages/lib-1.0.dist-info/METADATA", "1.0", "1.1"
USES_HELPERS = "from helpers import preprocess\ndef load(): return preprocess(1)"
USES_MODEL = "from helpers import Model\ndef load(): return Model().size(), Model().area"
METHOD = """
    class Images:
        def __init__(self, root, size, note):
            self.root, self.size, self.note = root, size, note
            self.lock, self.calls = __import__("threading").Lock(), 0
        def scaled(self):
            return self.size * 2
        @once
        def read(self, index):
            with self.lock:
                self.calls += 1
            return self.root, index, self.scaled()
    IMAGES = Images("train", 3, "first")
    def load(): return IMAGES.read(1)
"""

MUST_REBUILD = {
    # Code
    "a constant": Change("def load(): return 1", main("1", "2"), "`load` changed"),
    "the type of a constant": Change("def load(): return 1", main("1", "1.0"), "`load`"),
    "an operator": Change("def load(n=3): return n + 2", main("+", "*"), "`load`"),
    "a call of a library": Change(
        "import numpy as np\ndef load(): return np.ones(2)", main("ones", "zeros"), "`load`"
    ),
    "a comprehension": Change(
        "def load(): return [n + 1 for n in range(3)]", main("+ 1", "+ 2"), "`load`"
    ),
    "what a handler covers": Change(
        "def load():\n  n = 0\n  try:\n    n = 1\n    n = 1 / 0\n  except ZeroDivisionError: pass"
        "\n  return n",
        main("    n = 1\n    n = 1 / 0", "    n = 1 / 0\n    n = 1"),
        "`load`",
    ),
    "a helper": Change("def f(): return 1\ndef load(): return f()", main("1", "2"), "`f` changed"),
    "a helper in another file": Change(
        USES_HELPERS, helpers("+ 1", "+ 2"), "`preprocess` changed", HELPERS
    ),
    "a helper's helper": Change(USES_HELPERS, helpers("x * S", "x + S"), "`inner`", HELPERS),
    "a helper's global": Change(USES_HELPERS, helpers("= 2", "= 5"), "`SCALE`", HELPERS),
    "a helper through its module": Change(
        "import helpers\ndef load(): return helpers.inner(3)",
        helpers("x * S", "x + S"),
        "`inner`",
        HELPERS,
    ),
    "a helper that is imported inside": Change(
        "def load():\n  from helpers import inner\n  return inner(3)",
        helpers("x * S", "x + S"),
        "`inner`",
        HELPERS,
    ),
    "a helper that is imported by name": Change(
        "import importlib\ndef load(): return importlib.import_module('helpers').inner(3)",
        helpers("x * S", "x + S"),
        "helpers.py",
        HELPERS,
    ),
    "a helper that getattr finds": Change(
        "import helpers\ndef load(name='inner'): return getattr(helpers, name)(3)",
        helpers("x * S", "x + S"),
        "`inner`",
        HELPERS,
    ),
    "a helper in a table": Change(
        "from helpers import inner\nSTEPS = {'a': [inner]}\ndef load(k='a'): return STEPS[k][0](3)",
        helpers("x * S", "x + S"),
        "`inner`",
        HELPERS,
    ),
    "a helper in a package": Change(
        "import app.text\ndef load(): return app.text.clean()",
        ("app/rules.py", "1", "2"),
        "`rule`",
        {
            "app/__init__.py": "",
            "app/text.py": "from . import rules\ndef clean(): return rules.rule()",
            "app/rules.py": "def rule(): return 1",
        },
    ),
    "a helper under lru_cache": Change(
        "import functools\n@functools.lru_cache\ndef f(): return 1\ndef load(): return f()",
        main("1", "2"),
        "`f`",
    ),
    "a helper under contextmanager": Change(
        "import contextlib\n@contextlib.contextmanager\ndef f(): yield 1\n"
        "def load():\n  with f() as n: return n",
        main("1", "2"),
        "`f`",
    ),
    "a case of singledispatch": Change(
        "import functools\n@functools.singledispatch\ndef f(x): return 0\n"
        "@f.register\ndef _(x: int): return 5\ndef load(): return f(1)",
        main("5", "6"),
        "`_`",
    ),
    "a decorator's argument": Change(
        "def times(n): return lambda f: lambda: f() * n\n@times(2)\ndef f(): return 1\n"
        "def load(): return f()",
        main("times(2)", "times(3)"),
        "`n`",
    ),
    "a partial's argument": Change(
        "import functools\nf = functools.partial(pow, 2)\ndef load(): return f(3)",
        main("2", "4"),
        "`f`",
    ),
    "a recursive helper": Change(
        "def f(n): return g(n - 1) if n else 0\ndef g(n): return f(n) + 5\ndef load(): return f(2)",
        main("5", "6"),
        "`g`",
    ),
    "a memoized helper": Change(
        "@once\ndef f(): return 1\ndef load(): return f()", main("1", "2"), "`f`"
    ),
    "a method": Change(USES_MODEL, helpers("+ 0", "+ 9"), "`Model.size`", HELPERS),
    "a property": Change(USES_MODEL, helpers("**2", "**3"), "`Model.area`", HELPERS),
    "a class's attribute": Change(USES_MODEL, helpers("= 3", "= 5"), "`Model.depth`", HELPERS),
    "a constructor's default": Change(USES_MODEL, helpers("=4", "=5"), "`width`", HELPERS),
    "a base class": Change(
        "from helpers import Model\nclass Own(Model): pass\ndef load(): return Own.make()",
        helpers("11", "12"),
        "`Model.make`",
        HELPERS,
    ),
    "a dataclass's default": Change(
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n  n: int = 1\n"
        "def load(): return C()",
        main("= 1", "= 2"),
        "changed",
    ),
    "a dataclass's fields": Change(
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n  n: int\ndef load(): return C(1)",
        main("n: int", "m: int"),
        "changed",
    ),
    "a named tuple's fields": Change(
        "import collections\nP = collections.namedtuple('P', 'x y')\ndef load(): return P(1, 2)",
        main("x y", "y x"),
        "changed",
    ),
    "an enum's value": Change(
        "import enum\nclass E(enum.Enum):\n  A = 1\ndef load(): return E.A.value",
        main("= 1", "= 2"),
        "changed",
    ),
    # Libraries
    "a library's version": Change(
        "import lib\ndef load(): return lib.f()", UPGRADE, "version of lib", LIBRARY
    ),
    "a library's function": Change(
        "from lib import f\ndef load(): return f()", UPGRADE, "version of lib", LIBRARY
    ),
    "a library that is imported inside": Change(
        "def load():\n  import lib\n  return lib.f()", UPGRADE, "version of lib", LIBRARY
    ),
    "what a library requires": Change(
        "import lib\ndef load(): return lib.f()",
        ("site-packages/base-3.0.dist-info/METADATA", "3.0", "3.1"),
        "version of lib",
        LIBRARY,
    ),
    # Values
    "a global": Change("N = 1\ndef load(): return N", main("1", "2"), "`N` changed"),
    "a global that is computed": Change(
        "import os\nN = int(os.environ.get('N', 1))\ndef load(): return N", ("$N", "2"), "`N`"
    ),
    "an item of a dict": Change(
        "C = {'a': 1}\ndef load(): return C['a']", main("1", "2"), "`C['a']`"
    ),
    "the order of a dict": Change(
        "C = dict(a=1, b=1)\ndef load(): return list(C)", main("a=1, b=1", "b=1, a=1"), "`C`"
    ),
    "one element of a large array": Change(
        "import numpy as np\nA = np.zeros(1 << 20)\nA[77777] = 5\ndef load(): return A.sum()",
        main("= 5", "= 6"),
        "`A`",
    ),
    "a closure's value": Change(
        "def make(n): return lambda: n\nload = make(1)", main("1", "2"), "`n`"
    ),
    "a default": Change("def load(n=1): return n", main("1", "2"), "`n`"),
    "a keyword's default": Change("def load(*, n=1): return n", main("1", "2"), "`n`"),
    "a parsed argument": Change(
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('-n', default='1')\n"
        "args = p.parse_args()\ndef load(): return args.n",
        ("argv", "-n", "2"),
        "`args.n`",
    ),
    "the command line": Change(
        "import sys\ndef load(): return sys.argv[1:]", ("argv", "x"), "`sys.argv`"
    ),
    "a variable": Change(
        "import os\ndef load(): return os.environ.get('MODE')", ("$MODE", "b"), "$MODE changed"
    ),
    "a variable that a helper reads by a computed name": Change(
        "from os import getenv\ndef f(n): return getenv(n.upper())\ndef load(): return f('mode')",
        ("$MODE", "b"),
        "$MODE",
    ),
    "a variable in a path": Change(
        "import os\ndef load(): return os.path.expandvars('$MODE')", ("$MODE", "b"), "$MODE"
    ),
    "an attribute of self": Change(METHOD, main('"train"', '"test"'), "changed"),
    "an attribute that another method names": Change(METHOD, main(", 3,", ", 4,"), "changed"),
    "an argument": Change("N = 1\ndef load(n): return n", main("1", "2"), " ", call="load(N)"),
    "a function that is an argument": Change(
        "def f(): return 1\ndef load(g): return g()", main("1", "2"), "`f`", call="load(f)"
    ),
    "the class of an argument": Change(
        "from helpers import Model\nM = Model()\ndef load(m): return m.size()",
        helpers("+ 0", "+ 9"),
        "`Model.size`",
        HELPERS,
        "load(M)",
    ),
    # Files
    "a file that it opens": Change(
        "def load(): return open('data.csv').read()", EDIT_DATA, "data.csv changed", DATA
    ),
    "a file whose name is put together": Change(
        "def load(): return open('.'.join(['data', 'csv'])).read()", EDIT_DATA, "data.csv", DATA
    ),
    "a file that a thread opens": Change(
        "from concurrent.futures import ThreadPoolExecutor as P\nfrom pathlib import Path\n"
        "def load(): return P().submit(Path('.'.join(['data', 'csv'])).read_text).result()",
        EDIT_DATA,
        "data.csv",
        DATA,
    ),
    "a file that native code reads": Change(
        "import pyarrow.csv\ndef load(path): return pyarrow.csv.read_csv(path).to_pydict()",
        EDIT_DATA,
        "data.csv",
        DATA,
        "load('data.csv')",
    ),
    "a file that a child reads": Change(
        "import subprocess\ndef load(): return subprocess.check_output(['cat', 'data.csv'])",
        EDIT_DATA,
        "data.csv",
        DATA,
    ),
    "a file that it reads through a temporary link": Change(
        """
        import os, pathlib, tempfile
        def load():
            with tempfile.TemporaryDirectory() as d:
                link = pathlib.Path(d, "link")
                link.symlink_to(os.path.abspath(".".join(["data", "csv"])))
                return link.read_text()
        """,
        EDIT_DATA,
        "data.csv",
        DATA,
    ),
    "a file beside the program": Change(
        "import pathlib, pyarrow.csv\nHERE = pathlib.Path(__file__).parent\n"
        "def load(): return pyarrow.csv.read_csv(HERE / 'data.csv').to_pydict()",
        EDIT_DATA,
        "data.csv",
        DATA,
    ),
    "a file with its size and time kept": Change(
        "def load(): return open('data.csv').read()",
        ("sh", "cp -p data.csv was; printf 'a\\n2\\n' > data.csv; touch -r was data.csv"),
        "data.csv",
        DATA,
    ),
    "a file that appears": Change(
        "import os\ndef load(): return os.path.exists('local.toml')",
        ("sh", "touch local.toml"),
        "local.toml",
    ),
    "a link's target": Change(
        "def load(): return open('current').read()",
        ("sh", "echo 2 > v2; ln -sf v2 current"),
        "current",
        {"current": "1"},
    ),
    "a file that a memoized helper reads": Change(
        "@once\ndef f(): return open('.'.join(['data', 'csv'])).read()\nf()\n"
        "def load(): return f()",
        EDIT_DATA,
        "data.csv",
        DATA,
    ),
    "a file deep in a folder": Change(
        "import subprocess\ndef load(d): return subprocess.check_output(['grep', '-rc', '2', d])"
        ".count(b':1')",
        ("images/a/1.txt", "1", "2"),
        "images/",
        FOLDER,
        "load('images')",
    ),
    "a new match of a pattern": Change(
        "import glob\ndef load(): return sorted(glob.glob('ima' + str(chr(103)) + 'es/*/*'))",
        ("sh", "touch images/b/3.txt"),
        "images/",
        FOLDER,
    ),
    "a new file in a listing": Change(
        "import os\ndef load(): return sorted(os.listdir('/'.join(['IMAGES'.lower(), 'a'])))",
        ("sh", "touch images/a/3.txt"),
        "images/a",
        FOLDER,
    ),
    "the folder that a relative path is in": Change(
        "def load(): return open('data.csv').read()",
        ("cd", "other"),
        "data.csv",
        DATA | {"other/data.csv": "a\n2\n"},
    ),
    # Options
    "a path in depends_on": Change(
        "import os\ndef load(): return os.popen('cat da*').read()",
        EDIT_DATA,
        "data.csv",
        DATA,
        options="depends_on=['data.csv']",
    ),
    "the result of a function in depends_on": Change(
        "import os\ndef load(): return os.popen('echo $ROWS').read()",
        ("$ROWS", "2"),
        "`depends_on`",
        options="depends_on=[lambda: os.popen('echo $ROWS').read()]",
    ),
    "the same, of a memoized helper": Change(
        "import os\n@once(depends_on=lambda: os.popen('echo $ROWS').read())\n"
        "def f(): return os.popen('echo $ROWS').read()\ndef load(): return f()",
        ("$ROWS", "2"),
        "changed",
    ),
}

NOTHING = ("sh", "true")

MUST_NOT = {
    "a comment": Change("def load():\n  return 1", main("\n", "  # why\n  # more\n")),
    "a docstring": Change("def load():\n  return 'x', None", main(":\n", ":\n  'Doc.'\n")),
    "a comment in a program that parses its arguments": Change(
        "import argparse\ndef load(): return vars(argparse.ArgumentParser().parse_args())",
        main("def", "# why\ndef"),
    ),
    "moved lines": Change("def load():\n  return [n for n in (1, 2)]", main("def", "\n\n\ndef")),
    "formatting": Change(
        "def load(a=1):\n  if a: return max(a, 2)\n  return 0",
        main(" return max(a, 2)", "\n    return max(\n      a,\n      2,\n    )"),
    ),
    "annotations": Change("def load(n=1): return n", main("(n=1)", "(n: int = 1) -> int")),
    "a class's docstring and place": Change(
        USES_MODEL, helpers("class Model:", "\n\nclass Model:\n    'Doc.'"), files=HELPERS
    ),
    "a comment in a helper's file": Change(
        USES_HELPERS, helpers("def inner", "# why\ndef inner"), files=HELPERS
    ),
    "a function that it does not call": Change(USES_HELPERS, helpers("7", "8"), files=HELPERS),
    "the same, through the module": Change(
        "import helpers\ndef load(): return helpers.inner(1)", helpers("7", "8"), files=HELPERS
    ),
    "the rest of the program": Change("def load(): return 1\nX = 5", main("X = 5", "import csv")),
    "an item that it does not read": Change(
        "C = {'a': 1, 'b': 5}\ndef load(): return C['a']", main("5", "6")
    ),
    "an attribute that it does not name": Change(METHOD, main('"first"', '"second"')),
    "a variable that it does not read": Change(
        "import os\ndef load(): return os.getenv('MODE')", ("$OTHER", "b")
    ),
    "a variable that only a library reads": Change(
        "import tempfile\ndef load(): return bool(tempfile.gettempdir())", ("$TEMP", "/var/tmp")
    ),
    "the order of a set": Change(
        "S = set('abcdefgh')\ndef load(t): return sorted(S | t), 'a' in {'a', 'b', 'c'}",
        ("$PYTHONHASHSEED", "7"),
        call="load(set('xyz'))",
    ),
    "a library that it does not use": Change(
        "import lib\ndef load(): return lib.f()",
        ("site-packages/other-5.0.dist-info/METADATA", "5.0", "5.1"),
        files=LIBRARY,
    ),
    "a file that it does not read": Change(
        "def load(): return open('data.csv').read()", ("sh", "touch out.csv"), files=DATA
    ),
    "an output beside the program": Change(
        "import os\nHERE = os.path.dirname(__file__)\n"
        "def load(): return open(os.path.join(HERE, 'data.csv')).read()",
        ("sh", "touch out.csv"),
        files=DATA,
    ),
    "a counter": Change("n = 0\ndef load():\n  global n\n  n += 1\n  return 5", NOTHING),
    "a counter that it prints": Change(
        "n = 0\ndef load():\n  global n\n  n += 1\n  str(n)\n  return 5", NOTHING
    ),
    "a counter in a closure": Change(
        "def make():\n  n = 0\n  def load():\n    nonlocal n\n    n = n + 1\n    return 5\n"
        "  return load\nload = make()",
        NOTHING,
    ),
    "a counter in a dict": Change(
        "import collections\nN = collections.Counter()\ndef load():\n  N['x'] += 1\n  return 5",
        NOTHING,
    ),
    "an itertools counter": Change(
        "import itertools\nN = itertools.count()\ndef load(): return next(N) * 0", NOTHING
    ),
    "a list that it adds to": Change(
        "import os\nCALLS = [os.getpid()]\ndef load(): return CALLS.append(1)", NOTHING
    ),
    "a log file that it adds to": Change(
        "def load():\n  with open('builds.log', 'a') as f: f.write('x')\n  return 5",
        ("sh", "echo more >> builds.log"),
    ),
    "a counter in a file": Change(
        "from pathlib import Path\nP = Path('count.txt')\n"
        "def load():\n  P.write_text(str(int(P.read_text()) + 1))\n  return 5",
        NOTHING,
        files={"count.txt": "0"},
    ),
    "a temporary file": Change(
        "import tempfile, pathlib\ndef load():\n  with tempfile.TemporaryDirectory() as d:\n"
        "    (p := pathlib.Path(d, 'x')).write_text('5')\n    return p.read_text()",
        NOTHING,
    ),
    "temporary files that a child writes": Change(
        """
        import pathlib, subprocess, tempfile
        def load():
            with tempfile.TemporaryDirectory() as d:
                subprocess.run("mkdir parts; echo 5 > parts/a; echo 6 > b", shell=True, cwd=d)
                found = [*pathlib.Path(d, "parts").iterdir(), *pathlib.Path(d).glob("b*")]
                return [path.read_text() for path in found]
        """,
        NOTHING,
    ),
    "a logger, a lock and a client": Change(
        "import logging, threading, bridge\nlog = logging.getLogger('own')\n"
        "lock, c = threading.Lock(), bridge.connect()\n"
        "def load():\n  with lock: log.debug('%s', c.endpoint)\n  return 5",
        NOTHING,
    ),
    "a connection that it makes": Change(
        "import bridge\ndef load(): return bridge.connect().names('none')", NOTHING
    ),
    "a library's first use": Change(
        "import numpy as np\ndef load(): return np.random.default_rng(0).random(2)", NOTHING
    ),
    "a helper's own cache": Change(
        "SEEN = {}\ndef f(n):\n  if n not in SEEN: SEEN[n] = n * 2\n  return SEEN[n]\n"
        "def load(): return f(2)",
        NOTHING,
    ),
    "an ignored global": Change(
        "import os\nrank = os.getpid()\ndef load(): return rank * 0",
        NOTHING,
        options="ignore=['rank']",
    ),
    "an ignored variable": Change(
        "import os\ndef load(): return os.getenv('RANK') and None",
        ("$RANK", "1"),
        options="ignore=['RANK']",
    ),
    "an ignored file": Change(
        "def load(): return len(open('data.csv').read())",
        EDIT_DATA,
        files=DATA,
        options="ignore='data.csv'",
    ),
}
