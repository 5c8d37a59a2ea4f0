from launch import resolve_substitutions


def IfCondition(expression):
    return lambda service: resolve_substitutions(expression, service).lower() in ("true", "1")
