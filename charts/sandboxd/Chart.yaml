apiVersion: v2
name: sandboxd
description: Runs each MCP tool call in a fresh Linux sandbox, in pods with no privilege.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
