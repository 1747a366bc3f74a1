"""Runs Claude Code, Codex and Gemini CLI for one prompt, in a test's home, against a mock model."""

import json
import platform
import subprocess

import pytest

from tests.hosts.model import Model
from tests.support import toolbox

KEY = "made-up"


def _kit():
    return toolbox.installed("hosts") or pytest.skip("`make tools` installs the MCP hosts")


class ClaudeCode:
    name, own_shell = "claude-code", "Bash"

    def install(self, home):
        """Leaves what the host's first start would."""
        (home / ".claude.json").write_text('{\n  "hasCompletedOnboarding": true\n}\n')

    def command(self, url):
        # Its install script, which the toolbox does not run, would only copy this file.
        processor = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
        program = _kit() / f"node_modules/@anthropic-ai/claude-code-linux-{processor}/claude"
        env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
        env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        return [program, "-p", "Work.", "--allowedTools", "mcp__sandboxd"], env


class Codex:
    name, own_shell = "codex", "exec_command"

    def install(self, home):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text('# Mine.\napproval_policy = "never"\n')

    def command(self, url):
        provider = f'{{name="mock", base_url="{url}/v1", env_key="MOCK_KEY"}}'
        settings = ["model=mock", "model_provider=mock", f"model_providers.mock={provider}"]
        settings += ["analytics.enabled=false", "features.plugins=false"]
        options = [word for one in settings for word in ("-c", one)]
        command = [*toolbox.node_tool("codex"), "exec", "--skip-git-repo-check", *options]
        return [*command, "Work."], {"MOCK_KEY": KEY}


class Gemini:
    name, own_shell = "gemini", "run_shell_command"

    def install(self, home):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
        }
        (home / ".gemini").mkdir()
        (home / ".gemini/settings.json").write_text("// Mine.\n" + json.dumps(settings, indent=2))

    def command(self, url):
        env = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY}
        env |= {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}
        options = ["--model", "gemini-2.5-pro", "--approval-mode", "yolo", "--prompt", "Work."]
        return [*toolbox.node_tool("gemini"), *options], env


AGENTS = (ClaudeCode(), Codex(), Gemini())


def play(agent, daemon, script, env=None):
    """Has the host follow the script to its end. An assertion in the script fails the test."""
    with Model(script) as model:
        command, own = agent.command(model.url)
        done = subprocess.run(
            command,
            env=daemon.env | own | (env or {}),
            cwd=daemon.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=170,
        )
    if model.error:
        raise model.error
    assert model.finished, (done.stdout + done.stderr)[-3000:]
    return model
