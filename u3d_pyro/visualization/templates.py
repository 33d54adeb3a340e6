"""HTML templates, with every substituted value escaped, and images to embed in them."""

import base64
import io
from collections.abc import Callable

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)


def render_template(file_name: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(file_name).render(values)


def encode_data_url(save: Callable[..., None], file_format: str, media_type: str) -> str:
    content = io.BytesIO()
    save(content, format=file_format)
    return f"data:image/{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
