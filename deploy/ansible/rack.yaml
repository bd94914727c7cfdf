# Collects the machines' fingerprints into a file for `node-authorizer nodes enroll`, and installs node-join on them.
# docs/tasks/rack.md shows it in use.
- name: Bring machines to node-authorizer
  hosts: "{{ node_join_hosts | default('all') }}"
  become: true
  gather_subset: [min]
  vars:
    root: "{{ node_join_root | default('') }}"
    program: "{{ root }}/usr/local/bin/node-join"
    ca_file: "{{ root }}/etc/node-authorizer/ca.crt"
    common_flags: "{{ ['--authorizer', node_join_authorizer | default('tpm')] + (['--root', root] if root else []) }}"
  tasks:
  - name: Make the folders
    ansible.builtin.file: {path: "{{ item | dirname }}", state: directory, mode: "0755"}
    loop: ["{{ program }}", "{{ ca_file }}"]

  - name: Copy the cluster's CA
    ansible.builtin.copy: {src: "{{ node_join_ca_file }}", dest: "{{ ca_file }}", mode: "0644"}

  - name: Download node-join
    ansible.builtin.uri:
      url: "{{ node_join_server }}/v1/node-join/{{ ansible_facts.architecture }}"
      ca_path: "{{ ca_file }}"
      use_proxy: false
      dest: "{{ program }}"
      mode: "0755"
      force: true
    register: download
    until: download is succeeded
    retries: 10

  - name: Read the fingerprint
    ansible.builtin.command:
      argv: "{{ [program, 'fingerprint'] + common_flags }}"
    register: fingerprint
    changed_when: false
    # A machine must not be able to add rows to the file.
    failed_when: fingerprint.rc != 0 or fingerprint.stdout_lines | length != 1 or fingerprint.stdout is not match('[0-9a-f-]{29,64}$')

  - name: Install node-join, which asks until the machine is enrolled
    ansible.builtin.command:
      argv: >-
        {{ [program, 'install', '--server', node_join_server, '--ca-file', ca_file] + common_flags
        + node_join_flags | default(['--layout', 'kubeadm-join', '--credential', 'certificate']) }}

  - name: Write the file
    run_once: true
    delegate_to: localhost
    become: false
    ansible.builtin.copy:
      dest: "{{ node_join_list | default(inventory_dir ~ '/rack.csv') }}"
      mode: "0644"
      backup: true
      content: |
        name,fingerprint,addresses,labels,taints
        {% for name in ansible_play_hosts %}
        {% set host = hostvars[name] %}
        {{ host.node_name | default(name) }},{{ host.fingerprint.stdout }},"{{ host.node_addresses | default('') }}","{{ host.node_labels | default('') }}","{{ host.node_taints | default('') }}"
        {% endfor %}
