from launch import resolve_substitutions


def ParameterValue(value, value_type):
    assert value_type is str
    return lambda service: f"'{resolve_substitutions(value, service)}'"
