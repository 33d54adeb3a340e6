"""Rich output in notebooks."""


class Displayable:
    """A notebook shows an instance as `visualization.notebook` renders it."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        from u3d_pyro.visualization.notebook import render_html  # It imports the classes that inherit this one.

        return render_html(self)
