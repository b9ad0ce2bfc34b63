"""Launch files that are pasted into the console."""

import pytest
from textual import events

SERVICE = "  {0}:\n    image: vllm/vllm-openai\n    command: --model org/{0}\n"
COMPOSE = "# two servers\nservices:\n" + SERVICE.format("chat") + SERVICE.format("embed")


@pytest.mark.parametrize("into_dialog", [False, True])
async def test_a_pasted_compose_file_asks_which_service(console, into_dialog):
    async with console("yesterday") as operator:
        await operator.see("FAILED")
        if into_dialog:
            await operator.press("o", *"paste", "enter")
            await operator.see("The launch command")
        operator.app.post_message(events.Paste(COMPOSE.replace("\n", "\r")))
        await operator.see("Which of its servers?", "chat", "embed")
        await operator.press(*"embed", "enter")
        await operator.see("vLLM · not saved", "model org/embed")
