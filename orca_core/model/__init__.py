"""Pure values and rules, with no SQLAlchemy, PyIceberg or PyArrow."""
