"""The few facts about English words that labelling cannot learn from its phrases or from the taxonomy."""

from cagnet.language.tokens import COLOURS

# These nouns and their hyponyms get no colour modifier.
COLOURLESS_NOUNS = (
    "person, food, drink, zebra, giraffe, tiger, leopard, potted plant, wine glass, traffic light, "
    "stop sign, store, restaurant, scenery"
).split(", ")
# The participles that are complete without an object.
INTRANSITIVE_VERBS = frozenset(
    "eating flying grazing parked running sleeping smiling standing swimming walking".split()
)
# True of nearly everything, or too often wrong.
EXCLUDED_TAILS = frozenset(
    "wearing a shirt, wearing a jacket, with window, in the table, in the room, with head".split(", ")
)
# Added to inherited tails, by ancestor. Each is kept only where its scenery is detected.
LOCATIONS = {
    "": "on a table, on a desk, on the floor, on the wall, in the grass, on the street, in the water",
    "animal": "standing in the grass, lying in the grass, sitting in the grass, swimming in the water, "
    "standing in the snow, lying on the floor, lying on a blanket, sitting on a branch, resting on a rock, "
    "resting on a leaf, resting on a flower, on the sand, on the dirt",
    "bird": "perched on a branch, perched on a rock, standing in the water, swimming in the water, "
    "standing in the grass, flying in the sky, standing on the sand, perched on a fence",
}
# What a set may leave unboxed and is no scenery. Cells that look like these belong to no area.
DISTRACTORS = (
    "a person, a face, a hand, clothes, an animal, food, a machine, a tool, a toy, a vehicle, "
    "a plain black background, a plain white background, a blurry background"
).split(", ")
COLOUR_SYNONYMS = {"grey": "gray", "silver": "gray", "tan": "brown", "beige": "brown", "gold": "yellow"}
# Modifiers that one box cannot show to be true, or that carry no information.
EXCLUDED_MODIFIERS = frozenset(
    "adult another baby back big bottom bright closest colored computer dark far few first front full good "
    "half huge large last left license light little lone long man many middle more mother multiple "
    "necked nice one only other pair part person right same second several short side single small "
    "smaller tall third tiny top various very whole citrus landing sail two three".split()
)
# Nouns of tails that only give a position in the image, which the box already does.
POSITION_WORDS = frozenset(
    "area back background camera center color corner distance end foreground front group image left middle "
    "photo picture right row side top view".split()
)

# What class boxes leave out, by its noun. The plain phrase comes first, then those the teacher may prefer.
SCENERY = {
    "sky": "the sky, a clear blue sky, white clouds in the blue sky, a cloudy gray sky, "
    "a pale white sky, a black night sky",
    "grass": "a grassy field, green grass on the ground, tall green grass, dry brown grass",
    "tree": "trees in the background, green leafy trees, bare winter trees, tall pine trees, palm trees",
    "bush": "a bush, leafy green bushes",
    "leaf": "leaves, green leaves on a plant, dry brown leaves",
    "flower": "flowers, bright yellow flowers, pink flowers in bloom, small white flowers",
    "branch": "a tree branch",
    "rock": "rocks, large gray rocks, rough brown rocks",
    "water": "a body of water, calm blue water, waves in the ocean",
    "snow": "snow on the ground, white snow on the ground",
    "sand": "sand on the ground, a sandy beach",
    "dirt": "dirt on the ground, brown dirt on the ground",
    "mountain": "mountains in the distance, snowy mountains in the distance, green hills in the distance",
    "road": "a paved road, a gray paved road, a city street",
    "sidewalk": "a paved sidewalk, a gray concrete sidewalk, a brick sidewalk",
    "runway": "an airport runway",
    "railroad track": "railroad tracks",
    "tennis court": "a tennis court, a blue tennis court, a green tennis court",
    "baseball field": "a baseball field",
    "building": "a building in the background, a large brick building, a large white building, "
    "a large stone building",
    "fence": "a fence, a wooden fence, a metal fence",
    "sign": "a sign with writing",
    "wall": "a wall, a plain white wall, a plain beige wall, a plain gray wall, a blue painted wall, "
    "a green painted wall, a yellow painted wall, a red brick wall, a tiled wall, a wooden wall",
    "floor": "the floor, a brown wooden floor, a tiled floor, carpet on the floor, a gray floor",
    "ceiling": "the ceiling",
    "window": "a glass window",
    "door": "a door, a brown wooden door, a white painted door",
    "curtain": "a curtain, a white curtain, a shower curtain",
    "picture": "a framed picture on the wall",
    "lamp": "a lamp with a shade",
    "pillow": "a soft pillow, a soft white pillow",
    "blanket": "a soft blanket, a soft white blanket, a soft blue blanket",
    "cabinet": "kitchen cabinets, brown wooden kitchen cabinets, white kitchen cabinets",
    "counter": "a kitchen counter",
    "shelf": "shelves, shelves full of books",
    "desk": "a desk, a brown wooden desk",
    "table": "a table, a brown wooden table, a white table",
    "plate": "a plate, a round white plate, a plate of food",
}


def find_colours(text: str) -> list[str]:
    basic_terms = (COLOUR_SYNONYMS.get(word, word) for word in text.split())
    return [word for word in basic_terms if word in COLOURS]
