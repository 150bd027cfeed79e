import pytest

from bidwright.tasks.creatives.encoder import ImageEncoder


@pytest.fixture
def embedded_images(monkeypatch):
    """A list that records the bytes of every image passed to `ImageEncoder.embed_images`."""
    recorded_images, embed_images = [], ImageEncoder.embed_images

    def record_and_embed(self, images):
        recorded_images.extend(images := list(images))
        return embed_images(self, images)

    monkeypatch.setattr(ImageEncoder, "embed_images", record_and_embed)
    return recorded_images
