"""Summarise confident predictions, as in "Red top, blue jeans, long hair, backpack"."""

from collections.abc import Sequence
from statistics import fmean

from softbio.inference.predictions import Attribute, Attributes

#: The minimum probability of a confident prediction, which also requires a "yes" verdict.
MIN_CONFIDENT_PROBABILITY = 0.7
#: Every garment has a colour, so its most probable colour has a lower threshold.
MIN_TOP_COLOUR_PROBABILITY = 0.5

_MAX_PHRASES = 6
_MAX_COLOURS = 2
# The ranking bonus per occupied slot: a jacket occludes a shirt and determines the top's colour.
_SLOT_BONUS = 0.1


def describe_attributes(predictions: Sequence[Attributes]) -> str:
    """Describe the attributes that are confident across ``predictions``, or return "".

    ``predictions`` has one entry per model, all with the same attributes. Each slot takes one
    garment, which excludes conflicts such as jeans with a skirt. Coloured garments come first.
    Gender, age and appearance judgements are never included.
    """
    confident = _select_confident(predictions)
    colours = [attribute for attribute in confident if attribute.spec.colour]
    items: list[Attribute] = []
    for attribute in confident:
        occupied_slots = {slot for item in items for slot in item.spec.slots}
        if not attribute.spec.colour and not occupied_slots.intersection(attribute.spec.slots):
            items.append(attribute)
    order = list(predictions[0])
    items.sort(key=lambda attribute: order.index(attribute.name))

    phrases, listed_garments = [], []
    colour_slots = (
        attribute.spec.slots for attribute in predictions[0].values() if attribute.spec.colour
    )
    for slot in dict.fromkeys(slot for slots in colour_slots for slot in slots):
        garment = next((attribute for attribute in items if slot in attribute.spec.slots), None)
        if garment and garment.spec.slots[0] != slot:  # A dress is listed under its first slot.
            continue
        slot_colours = [colour for colour in colours if slot in colour.spec.slots][:_MAX_COLOURS]
        colour_text = " and ".join(attribute.spec.colour for attribute in slot_colours)
        if garment:
            listed_garments.append(garment)
            text = f"{colour_text} {_format_label(garment)}"
            phrases.append(_format_phrase(text, [*slot_colours, garment]))
        elif slot_colours:
            noun = _format_label(slot_colours[-1], slot_colours[-1].spec.colour)
            phrases.append(_format_phrase(f"{colour_text} {noun}", slot_colours))
    phrases += [
        _format_phrase(_format_label(item), [item]) for item in items if item not in listed_garments
    ]
    description = ", ".join(phrases[:_MAX_PHRASES])
    return description[:1].upper() + description[1:]


def _select_confident(predictions: Sequence[Attributes]) -> list[Attribute]:
    """Return the confident attributes of ``predictions[0]``, by descending rank."""
    means = {
        name: fmean(attributes[name].probability for attributes in predictions)
        for name in predictions[0]
    }
    confident, seen_colour_slots = [], set()
    for name in sorted(means, key=means.__getitem__, reverse=True):
        per_model = [attributes[name] for attributes in predictions]
        spec = per_model[0].spec
        if (
            not (spec.described and spec.shown_by_default and per_model[0].visible)
            or spec.judgement
        ):
            continue
        if spec.colour and spec.slots not in seen_colour_slots:
            is_confident = means[name] >= MIN_TOP_COLOUR_PROBABILITY
            seen_colour_slots.add(spec.slots)
        else:
            is_unanimous = all(attribute.present for attribute in per_model) and any(
                attribute.verdict == "yes" for attribute in per_model
            )
            is_confident = is_unanimous and means[name] >= MIN_CONFIDENT_PROBABILITY
        if is_confident:
            confident.append(per_model[0])
    return sorted(
        confident,
        key=lambda attribute: -means[attribute.name] - _SLOT_BONUS * len(attribute.spec.slots),
    )


def _format_phrase(text: str, attributes: Sequence[Attribute]) -> str:
    """Strip ``text``, and mark it if any of the ``attributes`` that it describes is untested."""
    is_untested = any(attribute.untested for attribute in attributes)
    return text.strip() + (" (untested)" if is_untested else "")


def _format_label(attribute: Attribute, prefix: str = "") -> str:
    """Lowercase the label's initial and strip ``prefix``. "PPE" and "V-neck" keep their case."""
    label = attribute.label
    if label[1:2].islower():
        label = label[0].lower() + label[1:]
    return label.removeprefix(prefix).strip()
