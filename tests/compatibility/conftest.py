from tests.support.releases import first_release

__all__ = ["first_release"]
