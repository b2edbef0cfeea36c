"""Reading a worker's metrics."""

from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families


def scrape(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()


def value(port, name, **labels):
    families = text_string_to_metric_families(scrape(port))
    samples = (sample for family in families for sample in family.samples)
    wanted = f"redislock_{name}", labels
    return next((s.value for s in samples if (s.name, s.labels) == wanted), None)
