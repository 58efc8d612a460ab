"""Random JSON schemas, all of which can be enforced and have short answers."""

from hypothesis import strategies as st

KEYS = st.sampled_from(["a", "b", "ab", "name", "é", "x-y", "$ref_"])
_TEXT = st.text('a"\\\n é船<>,)=', max_size=4)
_LEAVES = st.one_of(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "null"},
            {"type": "string", "pattern": "^[a-c]{2}\\d$"},
            {"type": "string", "format": "date"},
            {"type": "integer", "minimum": -30, "maximum": 30, "multipleOf": 3},
            {"type": ["boolean", "null"]},
            {"$ref": "#/$defs/mood"},
            {"anyOf": [{"$ref": "#/$defs/mood"}, {"type": "null"}]},
        ]
    ),
    st.builds(lambda n: {"type": "string", "minLength": n, "maxLength": n + 2}, st.integers(0, 2)),
    st.builds(
        lambda values: {"enum": values}, st.lists(_TEXT | st.integers(0, 9), min_size=1, max_size=3)
    ),
    st.builds(
        lambda value: {"const": value}, _TEXT | st.none() | st.lists(st.booleans(), max_size=2)
    ),
)


@st.composite
def _objects(draw, values):
    properties = draw(st.dictionaries(KEYS, values, min_size=1, max_size=3))
    required = [key for key in properties if draw(st.booleans())]
    return {"type": "object", "properties": properties, "required": required}


_VALUES = st.recursive(
    _LEAVES,
    lambda inner: (
        _objects(inner)
        | st.builds(lambda x: {"type": "array", "items": x, "maxItems": 2}, inner)
        | st.builds(lambda x: {"anyOf": x}, st.lists(inner, min_size=2, max_size=2))
    ),
    max_leaves=4,
)
_DEFINITIONS = {"$defs": {"mood": {"type": "string", "enum": ["glad", "sad"]}}}
SCHEMAS = _VALUES.map(lambda schema: schema | _DEFINITIONS)
OBJECTS = _objects(_VALUES).map(lambda schema: schema | _DEFINITIONS)
