from dataclasses import fields, is_dataclass

from coseg_torch.options import Options
from coseg_torch.settings import Resources, Settings


def test_typed_keywords_equal_the_settings_fields():
    def list_field_names(cls):
        return {
            name
            for field in fields(cls)
            for name in (list_field_names(field.type) if is_dataclass(field.type) else [field.name])
        }

    assert Options.__annotations__.keys() == (list_field_names(Resources) | list_field_names(Settings)) - {"preset"}
