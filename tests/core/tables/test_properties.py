"""Properties that hold for any frame, any keys and any partition spec."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count, product

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st
from pyiceberg import transforms

from orca_core import Ctx, Partitions, Window, tables
from tests.core.tables.engines import assert_metadata_is_true

NUMBERS = count()
TEXT = st.text(max_size=20) | st.text("a\U0010ffff\ud7ff", min_size=15, max_size=18)
LEAVES = [
    (pa.bool_(), st.booleans()),
    (pa.int8(), st.integers(-128, 127)),
    (pa.uint32(), st.integers(0, 2**32 - 1)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    (pa.decimal128(5, 2), st.decimals(-999, 999, places=2)),
    (pa.decimal128(25, 0), st.integers(-(10**24), 10**24).map(Decimal)),
    (pa.string(), TEXT),
    (pa.large_string(), TEXT),
    (pa.string_view(), TEXT),
    (pa.dictionary(pa.int16(), pa.string()), TEXT),
    (pa.binary(), st.binary(max_size=20)),
    (pa.binary(3), st.binary(min_size=3, max_size=3)),
    (pa.date32(), st.dates()),
    (pa.time64("ns"), st.times()),
    (pa.timestamp("us"), st.datetimes()),
    (pa.timestamp("us", "UTC"), st.datetimes(timezones=st.just(UTC))),
]
NAMES = st.lists(st.text("ab _é/'", min_size=1, max_size=3), min_size=1, max_size=3, unique=True)


def allow_null(values):
    return values | st.none()


@st.composite
def draw_types(draw, depth=2):
    """An Arrow type, and a strategy for its values."""
    nesting = draw(st.sampled_from(["none", "none", "list", "struct", "map"][: 5 if depth else 1]))
    if nesting == "none":
        return draw(st.sampled_from(LEAVES))
    if nesting == "struct":
        fields = {name: draw(draw_types(depth - 1)) for name in draw(NAMES)}
        values = st.fixed_dictionaries({name: allow_null(v) for name, (_, v) in fields.items()})
        return pa.struct({name: data_type for name, (data_type, _) in fields.items()}), values
    data_type, values = draw(draw_types(depth - 1))
    if nesting == "map":
        pairs = st.dictionaries(TEXT, allow_null(values), max_size=2)
        return pa.map_(pa.string(), data_type), pairs.map(lambda mapping: list(mapping.items()))
    return draw(st.sampled_from([pa.list_, pa.large_list]))(data_type), st.lists(
        allow_null(values), max_size=3
    )


@st.composite
def draw_frames(draw):
    length = draw(st.integers(2, 6))
    columns = {}
    for name in draw(NAMES):
        data_type, values = draw(draw_types())
        columns[name] = pa.array(
            draw(st.lists(allow_null(values), min_size=length, max_size=length)), data_type
        )
    whole, cut = pa.table(columns), draw(st.integers(1, length - 1))
    return pa.concat_tables([whole[cut:], whole[:cut]])


def create_dataset(lake):
    name = f"lake.t{next(NUMBERS)}"
    return name, lambda: Ctx(
        "p", 0, "s", "", declared_reads=[name], declared_writes=[name], catalog=lake.catalog
    )


def format_rows(rows):
    """As text, in which NaN equals NaN, and zones are spelt alike."""
    return repr(rows.to_pylist())


@settings(max_examples=100)
@given(draw_frames())
def test_any_supported_frame_round_trips(lake, frame):
    name, ctx = create_dataset(lake)
    tables.append(ctx(), name, frame)
    first = tables.scan(ctx(), name)
    assert format_rows(first.to_arrow()) == format_rows(frame)
    assert_metadata_is_true(lake.catalog.load_table(name))
    tables.replace(ctx(), name, first.to_polars())
    assert format_rows(tables.batches(ctx(), name).read_all()) == format_rows(frame)


START = datetime(1969, 12, 30, 21, tzinfo=UTC)
HOURS = 9
WINDOWS = [
    Window(str(n), START + n * timedelta(hours=HOURS), START + (n + 1) * timedelta(hours=HOURS))
    for n in range(5)
]
REGIONS = ["", "a", "a" * 17, "a" * 17 + "b"]
CODES = [-1, 0, 10]
FIELDS = {
    "ts": ["identity", "year", "month", "day", "hour", "bucket[2]", "void"],
    "region": ["identity", "truncate[1]", "bucket[3]"],
    "code": ["identity", "truncate[10]", "bucket[2]"],
}
SPECS = st.fixed_dictionaries({}, optional={c: st.sampled_from(t) for c, t in FIELDS.items()})
CELLS = list(product(range(len(WINDOWS)), REGIONS, CODES))
OFFSETS = st.sampled_from(
    [timedelta(0), timedelta(hours=3), timedelta(hours=HOURS, microseconds=-1)]
)
SCHEMA = pa.schema(
    {"ts": pa.timestamp("us", "UTC"), "region": pa.string(), "code": pa.int64(), "v": pa.int64()}
)


def update_spec(table, spec):
    with table.update_spec() as update:
        for field in table.spec().fields:
            update.remove_field(field.name)
    with table.update_spec() as update:
        for column, transform in spec.items():
            update.add_field(column, transforms.parse_transform(transform), f"p{next(NUMBERS)}")


@settings(max_examples=60)
@given(st.data())
def test_replacing_any_keys_changes_exactly_their_rows(lake, data):
    name, ctx = create_dataset(lake)
    lake.catalog.create_namespace_if_not_exists("lake")
    metrics = data.draw(st.sampled_from(["truncate(16)", "none"]))
    lake.catalog.create_table(name, SCHEMA, properties={"write.metadata.metrics.default": metrics})
    model = {}

    def rows_in(cells):
        rows = []
        for window, region, code in cells:
            model[value := next(NUMBERS)] = window, region, code
            ts = None if window is None else WINDOWS[window].start + data.draw(OFFSETS)
            rows.append({"ts": ts, "region": region, "code": code, "v": value})
        return pa.Table.from_pylist(rows, SCHEMA)

    for _ in range(2):
        update_spec(lake.catalog.load_table(name), data.draw(SPECS))
        with_nulls = st.sampled_from([*CELLS, (None, "a", 0), (0, None, 0), (0, "a", None)])
        tables.append(
            ctx(), name, rows_in(data.draw(st.lists(with_nulls, min_size=4, max_size=12)))
        )

    dimensions = data.draw(st.lists(st.sampled_from(range(3)), min_size=1, unique=True))

    def key(cell):
        return tuple(cell[dimension] for dimension in dimensions)

    likely = st.sampled_from([cell for cell in model.values() if None not in cell] or CELLS)
    chosen = set(
        map(key, data.draw(st.lists(likely | st.sampled_from(CELLS), min_size=1, max_size=4)))
    )
    said = {
        repr(key_values): tuple(
            WINDOWS[v] if dimension == 0 else str(v)
            for dimension, v in zip(dimensions, key_values, strict=True)
        )
        for key_values in sorted(chosen)
    }
    partitions = Partitions(tuple(SCHEMA.names[dimension] for dimension in dimensions), said)
    inside = {value for value, cell in model.items() if key(cell) in chosen}
    assert sorted(tables.read(ctx(), name, partition_by=partitions)["v"].to_pylist()) == sorted(
        inside
    )

    allowed = st.sampled_from([cell for cell in CELLS if key(cell) in chosen])
    tables.replace(
        ctx(), name, rows_in(data.draw(st.lists(allowed, max_size=4))), partition_by=partitions
    )
    table = lake.catalog.load_table(name)
    assert sorted(table.scan().to_arrow()["v"].to_pylist()) == sorted(model.keys() - inside)
    assert_metadata_is_true(table)
