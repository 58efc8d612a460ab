"""A two-tool agent and a typed extraction, as each framework's own documents write them.

Each gets only the server's address and the model's name. It imports its framework itself,
so that one can be run without the others.
"""

import asyncio
import json

from pydantic import BaseModel

QUESTION = "What is the weather in Oslo, and what is 1234 plus 4321?"
NOTE = "Extract the person: Ada Lovelace is 36 years old."

calls = []


class Person(BaseModel):
    """A person's name and age."""

    name: str
    age: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    calls.append(("get_weather", city))
    return "Sunny, 21 degrees"


def add(a: int, b: int) -> int:
    """Add two integers."""
    calls.append(("add", a, b))
    return a + b


TOOLS = [get_weather, add]


def _langchain(model):
    from langchain.agents import create_agent

    state = create_agent(model, TOOLS).invoke({"messages": [("user", QUESTION)]})
    return state["messages"][-1].text, model.with_structured_output(Person).invoke(NOTE)


def langchain_openai(url, name):
    from langchain_openai import ChatOpenAI

    return _langchain(ChatOpenAI(model=name, base_url=f"{url}/v1", api_key="unused"))


def langchain_anthropic(url, name):
    from langchain_anthropic import ChatAnthropic

    return _langchain(ChatAnthropic(model=name, base_url=url, api_key="unused"))


def langchain_ollama(url, name):
    from langchain_ollama import ChatOllama

    return _langchain(ChatOllama(model=name, base_url=url))


def llama_index(url, name):
    from llama_index.core import PromptTemplate
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai_like import OpenAILike

    abilities = {"is_chat_model": True, "is_function_calling_model": True}
    llm = OpenAILike(model=name, api_base=f"{url}/v1", api_key="unused", **abilities)

    async def run():
        return await FunctionAgent(tools=TOOLS, llm=llm).run(QUESTION)

    return str(asyncio.run(run())), llm.structured_predict(Person, PromptTemplate(NOTE))


def litellm(url, name):
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from litellm import completion

    target = {"model": f"openai/{name}", "api_base": f"{url}/v1", "api_key": "unused"}
    messages = [{"role": "user", "content": QUESTION}]
    tools, functions = list(map(convert_to_openai_tool, TOOLS)), {f.__name__: f for f in TOOLS}
    while (
        reply := completion(**target, messages=messages, tools=tools).choices[0].message
    ).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            result = functions[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    typed = completion(
        **target, messages=[{"role": "user", "content": NOTE}], response_format=Person
    )
    return reply.content, Person.model_validate_json(typed.choices[0].message.content)


def _pydantic_ai(kind, url, name):
    from pydantic_ai import Agent
    from pydantic_ai.providers.openai import OpenAIProvider

    model = kind(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="unused"))
    answer = Agent(model, tools=TOOLS).run_sync(QUESTION).output
    return answer, Agent(model, output_type=Person).run_sync(NOTE).output


def pydantic_ai_chat(url, name):
    from pydantic_ai.models.openai import OpenAIChatModel

    return _pydantic_ai(OpenAIChatModel, url, name)


def pydantic_ai_responses(url, name):
    from pydantic_ai.models.openai import OpenAIResponsesModel

    return _pydantic_ai(OpenAIResponsesModel, url, name)


def openai_agents(url, name):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    async def run():
        model = OpenAIResponsesModel(name, AsyncOpenAI(base_url=f"{url}/v1", api_key="unused"))
        helper = Agent("Helper", model=model, tools=list(map(function_tool, TOOLS)))
        streamed = Runner.run_streamed(helper, QUESTION)
        async for _ in streamed.stream_events():
            pass
        typed = await Runner.run(Agent("Reader", model=model, output_type=Person), NOTE)
        return streamed.final_output, typed.final_output

    return asyncio.run(run())


def instructor(url, name):
    """It has no agent. Its form of two tools is a class for each."""
    from collections.abc import Iterable

    from instructor import Mode, from_openai
    from openai import OpenAI

    class GetWeather(BaseModel):
        """Get the current weather in a city."""

        city: str

    class Add(BaseModel):
        """Add two integers."""

        a: int
        b: int

    def ask(text, kind, mode):
        client = from_openai(OpenAI(base_url=f"{url}/v1", api_key="unused"), mode=mode)
        return client.create(
            model=name, messages=[{"role": "user", "content": text}], response_model=kind
        )

    asked = ask(QUESTION, Iterable[GetWeather | Add], Mode.PARALLEL_TOOLS)
    results = [(add if isinstance(x, Add) else get_weather)(**dict(x)) for x in asked]
    return str(results), ask(NOTE, Person, Mode.TOOLS)


FRAMEWORKS = {
    each.__name__: each
    for each in (
        *(langchain_openai, langchain_anthropic, langchain_ollama, llama_index, litellm),
        *(pydantic_ai_chat, pydantic_ai_responses, openai_agents, instructor),
    )
}
