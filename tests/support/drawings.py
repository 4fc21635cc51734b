"""Images that a real model can answer a question about. They use no font, so their pixels are the same anywhere."""

from PIL import Image, ImageDraw

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _canvas(width, height, colour):
    return (image := Image.new("RGB", (width, height), colour)), ImageDraw.Draw(image)


def circle():
    image, draw = _canvas(400, 400, "white")
    draw.ellipse((80, 80, 320, 320), "red")
    return image


def house():
    image, draw = _canvas(640, 300, "skyblue")
    draw.rectangle((0, 240, 640, 300), "green")
    draw.ellipse((520, 20, 600, 100), "yellow")
    draw.rectangle((200, 130, 380, 260), "tan")
    draw.polygon([(180, 130), (290, 50), (400, 130)], "brown")
    draw.rectangle((270, 190, 310, 260), "black")
    draw.rectangle((220, 155, 255, 190), "white")
    return image


def squares():
    image, draw = _canvas(900, 200, "white")
    for left in (100, 390, 680):
        draw.rectangle((left, 40, left + 120, 160), "blue")
    return image


def word():
    image, draw = _canvas(520, 130, "white")
    letters = {
        "H": [[(0, 0), (0, 2)], [(1, 0), (1, 2)], [(0, 1), (1, 1)]],
        "E": [[(1, 0), (0, 0), (0, 2), (1, 2)], [(0, 1), (0.8, 1)]],
        "A": [[(0, 2), (0.5, 0), (1, 2)], [(0.2, 1.3), (0.8, 1.3)]],
        "T": [[(0, 0), (1, 0)], [(0.5, 0), (0.5, 2)]],
    }
    for at, strokes in enumerate(letters.values()):
        for stroke in strokes:
            draw.line([(110 + 80 * at + 55 * x, 25 + 40 * y) for x, y in stroke], "black", 10, "curve")
    return image


def chart():
    image, draw = _canvas(230, 500, "white")
    draw.line([(20, 20), (20, 470), (220, 470)], "black", 3)
    for left, top, colour in ((40, 330, "orange"), (100, 60, "green"), (160, 220, "purple")):
        draw.rectangle((left, top, left + 45, 468), colour)
    return image


QUESTIONS = {
    circle: "What colour and shape is this?",
    house: "Describe this picture in one sentence.",
    squares: "How many squares are there?",
    word: "What word is written here?",
    chart: "Which bar is the tallest?",
}
