schema_version: 2
name: acme
title: Acme (a fake vendor)
server:
  cli:
    program: acme
    env: {ACME_URL: "{ACME_URL}"}
    login: {argv: [login, "{ACME_USER}"], stdin: "{ACME_PASSWORD}"}
    health: {argv: [health]}
    session_files: [.acme/session.json]
    operations:
      - name: whoami
        description: Say whose account this is.
        read_only: true
        argv: [whoami]
      - name: echo
        description: Print the arguments that the CLI received.
        read_only: true
        argv: [echo, "{text}", [--tag, "{tag}"], ["--count={count}"], [--color, "{color}"], [--loud, "{loud}"]]
        params:
          text: {type: text, max_length: 200}
          tag: {type: text, pattern: "^[a-z-]+$", optional: true}
          count: {type: integer, maximum: 10, optional: true}
          color: {type: choice, choices: [red, green], optional: true}
          loud: {type: boolean, optional: true}
      - name: upper
        description: Write a file in capital letters.
        argv: [upper, "{source}", "{target}"]
        max_output_bytes: 1048576
        params:
          source: {type: input_file}
          target: {type: output_file}
      - name: wait
        description: Write a file once the vendor lets the call go on.
        argv: [wait, "{target}"]
        params:
          target: {type: output_file}

      # What real CLIs do on a bad day.
      - {name: renew, description: Replace the token and print both., argv: [renew]}
      - {name: forbidden, description: Fail although the login is good., argv: [forbidden]}
      - {name: flood, description: Print without end., argv: [flood]}
      - {name: hang, description: Never end., argv: [hang], timeout_seconds: 3}
      - {name: linger, description: End and leave a descendant on the pipes., argv: [linger], timeout_seconds: 3}
      - name: leak
        description: Print the token and the password, and write them to a file.
        argv: [leak, "{ACME_PASSWORD.file}", "{target}"]
        params:
          target: {type: output_file}
      - name: forget
        description: Report success without writing the file.
        argv: [forget, "{target}"]
        params:
          target: {type: output_file}
fields:
  - {name: ACME_URL, type: url, secret: false, hint: "The fake vendor's address"}
  - {name: ACME_USER, type: string, secret: false, hint: "The user's name"}
  - {name: ACME_PASSWORD, type: string, secret: true, hint: "The user's password"}
variants:
  - name: password
    fields: [ACME_URL, ACME_USER, ACME_PASSWORD]
