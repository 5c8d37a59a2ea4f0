from launch import resolve_substitutions


def LaunchConfiguration(name):
    return lambda service: service.configuration[name]


def PathJoinSubstitution(parts):
    return lambda service: "/".join(resolve_substitutions(part, service) for part in parts)
