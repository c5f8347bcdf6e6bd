import pytest

from tests.conformance.engine import SparkEngine


@pytest.fixture
def engine(spark, lake):
    return SparkEngine(spark, lake)
