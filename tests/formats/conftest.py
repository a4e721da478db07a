from tests.core.conftest import bench

__all__ = ["bench"]
