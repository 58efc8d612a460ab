"""A little of each kind of text that models are given, to calibrate int4 on."""

SAMPLE_TEXT = """\
The harbour was quiet by six, and the last ferry had already turned its lights toward the islands. \
"We could wait until morning," she said, but nobody answered.

How does a vaccine work? It shows the immune system a harmless part of a germ, so that the body \
can recognise the real one later. Three things matter most:

1. **Dose**: about 0.5 ml, given twice, 21 days apart.
2. **Storage**: between 2 and 8 °C.
3. **Cost**: $14.50 per person in 2019, which is 37% less than in 2008.

```python
def median(values: list[float]) -> float:
    # Sort a copy, and take the middle.
    ordered = sorted(values)
    return ordered[len(ordered) // 2]
```

{"name": "get_weather", "arguments": {"city": "Oslo", "days": 3, "metric": true}}

If 3x + 7 = 22, then x = (22 - 7) / 3 = 5. The court ruled that the contract was void, and shares \
in the company fell sharply on Tuesday. I'm sorry, but I can't find your order. Could you send me \
its number? Thanks!

Le train part à midi. Wir treffen uns morgen am Bahnhof. ¿Dónde está la biblioteca? \
Сегодня холодно. 今天天气很好。"""
