"""A complete engine that echoes the prompt. Run it next to `tokenplane serve`."""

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
    run(Echo())  # Connects to 127.0.0.1:50051, or to TOKENPLANE_CONTROL_PLANE.
