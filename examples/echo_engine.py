"""A complete engine, which says the prompt back. Run it beside `tokenplane serve`."""

from tokenplane.sdk import Attempt, Engine, Model, Profile, run


class Echo(Engine):
    async def describe(self) -> Profile:
        return Profile(models=[Model(name="echo")])

    async def generate(self, attempt: Attempt) -> None:
        words = attempt.prompt_text.split()
        answer = words[: attempt.max_tokens]
        for word in answer:
            await attempt.send(word + " ")
        attempt.finish("stop" if answer == words else "length")
        attempt.usage(prompt_tokens=len(words), completion_tokens=len(answer))


if __name__ == "__main__":
    run(Echo())  # Dials 127.0.0.1:50051, or TOKENPLANE_CONTROL_PLANE.
