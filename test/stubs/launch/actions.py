from launch import resolve_substitutions


def SetLaunchConfiguration(name, value):
    return lambda service: service.configuration.update({name: value})


def DeclareLaunchArgument(name, default_value=None, description=""):
    def declare_argument(service):
        if name not in service.configuration:
            assert default_value is not None, f"the argument {name} is required"
            service.configuration[name] = resolve_substitutions(default_value, service)

    return declare_argument


def Shutdown():
    return lambda service: setattr(service, "is_shutdown", True)
