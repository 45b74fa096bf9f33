from tests.support.observe import is_empty
from tests.support.samples import OWN, TABLE, TENSORS, assert_equal
from tests.support.toolchains import build

PRINTED = """read back 1 2 3 4 5 6
bridge.zero_copy.fallback export 24
bridge.zero_copy.fallback import 24
"""


def test_the_example_exports_imports_and_subscribes(node_example, worker, attached):
    for value in (*TENSORS.values(), TABLE):
        attached.put(value, name="in")
        assert build("node", node_example, worker.endpoint, "in") == PRINTED
        assert_equal(attached.get("from node", take=True), OWN)
        if value is TABLE:
            assert attached.get("copy of in", take=True).equals(TABLE)
        else:
            assert_equal(attached.get("copy of in", take=True), value)
    attached.close("in")
    assert is_empty(attached) and attached.stats().clients == 1
