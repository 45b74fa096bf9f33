from tests.unit.datasets.conftest import _fallbacks_are_errors, _preloaded, share, start_method

__all__ = ["_fallbacks_are_errors", "_preloaded", "share", "start_method"]
