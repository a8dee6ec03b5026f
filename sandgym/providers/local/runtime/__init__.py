"""The program that starts and supervises local sandboxes. It forks and makes system calls, and so executes no helper.

    launcher              one for a provider: a small Python that has the host's tools at its root, and nothing else
      init                one for a sandbox: it owns the files and the network, and ends every process when it ends
        supervisor        one for the agent, and one for a grader: it runs commands, and moves files
          bash            under the sandbox's limits

Each of the first three serves calls from sandgym on a socket, and exits when that closes, as it does however sandgym
exits. They use only the standard library, and import all that they need at once, as their root soon has no Python.
"""
