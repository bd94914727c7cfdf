# The nodes' identity, firewall and pool.

mock_provider "aws" {
  mock_data "aws_ami" {
    defaults = {
      architecture     = "x86_64"
      root_device_name = "/dev/sda1"
    }
  }

  mock_data "aws_ec2_instance_type" {
    defaults = {
      supported_architectures = ["x86_64"]
    }
  }

  mock_resource "aws_launch_template" {
    defaults = {
      id             = "lt-0abc"
      latest_version = 1
    }
  }
}

variables {
  name                             = "join-prod"
  cluster_name                     = "prod"
  cluster_tag                      = "prod-x7"
  tag_security_group               = true
  dns_record                       = null
  worker_security_group_ids        = []
  shared_security_group_ids        = []
  vpc_id                           = "vpc-0abc"
  instance_profile                 = "nodes.prod"
  create_instance_profile          = true
  control_plane_security_group_ids = ["sg-0c"]
  create_control_plane_rules       = true
  node_security_group_ids          = ["sg-0d"]
  api_server_port                  = 443
  extra_control_plane_ports        = []
  pool = {
    name          = "workers"
    user_data     = "#cloud-config"
    image         = "ami-0abc"
    instance_type = "m6i.large"
    subnet_ids    = ["subnet-0a"]
    initial_size  = 2
    min_size      = 0
    max_size      = 100
    disk_size     = 50
    tags          = { team = "a" }
  }
}

run "makes_a_hardened_pool" {
  module {
    source = "./nodes"
  }

  assert {
    condition     = jsondecode(aws_iam_role.nodes[0].assume_role_policy).Statement[*].Principal == [{ Service = "ec2.amazonaws.com" }]
    error_message = "Only EC2 may assume the role."
  }

  assert {
    condition     = aws_launch_template.nodes[0].metadata_options[0].http_tokens == "required" && aws_launch_template.nodes[0].metadata_options[0].http_put_response_hop_limit == 1
    error_message = "The metadata service must be IMDSv2 with one hop."
  }

  assert {
    condition     = aws_launch_template.nodes[0].block_device_mappings[0].device_name == "/dev/sda1" && tobool(aws_launch_template.nodes[0].block_device_mappings[0].ebs[0].encrypted)
    error_message = "The root disk must be encrypted."
  }

  assert {
    condition     = aws_launch_template.nodes[0].tag_specifications[0].tags == tomap({ Name = "workers", team = "a", "kubernetes.io/cluster/prod-x7" = "owned" })
    error_message = "Instances must have the cluster's tag and the user's."
  }

  assert {
    condition     = aws_launch_template.nodes[0].network_interfaces[0].security_groups == toset([aws_security_group.nodes.id, "sg-0d"])
    error_message = "Instances must have both groups."
  }

  assert {
    condition     = aws_security_group.nodes.tags["karpenter.sh/discovery"] == "prod"
    error_message = "Karpenter must be able to find the group."
  }

  assert {
    condition     = aws_security_group.nodes.tags["kubernetes.io/cluster/prod-x7"] == "shared"
    error_message = "The cloud controller must be able to find the group."
  }

  assert {
    condition     = length(aws_autoscaling_group.nodes[0].instance_refresh) == 0 && contains(aws_autoscaling_group.nodes[0].suspended_processes, "AZRebalance")
    error_message = "The group must not replace running nodes by itself."
  }

  assert {
    condition     = aws_vpc_security_group_ingress_rule.control_plane_from_nodes["sg-0c tcp 443 443"].security_group_id == "sg-0c"
    error_message = "Nodes must reach the API server."
  }

  assert {
    condition = alltrue([
      for rule in aws_vpc_security_group_ingress_rule.control_plane_from_nodes :
      rule.ip_protocol == "tcp" ? rule.to_port < 2379 || rule.from_port > 2380 : contains(["udp", "icmp", "4"], rule.ip_protocol)
    ])
    error_message = "Nodes must not reach etcd."
  }

  assert {
    condition     = keys(aws_vpc_security_group_ingress_rule.nodes_from_cluster) == ["nodes", "sg-0c", "sg-0d"] && length(aws_vpc_security_group_egress_rule.nodes_to_anywhere) == 2
    error_message = "Nodes must be open to the cluster, and have egress."
  }
}

run "keeps_its_size_on_a_later_apply" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    pool = {
      name          = "workers"
      user_data     = "#cloud-config"
      image         = "ami-0abc"
      instance_type = "m6i.large"
      subnet_ids    = ["subnet-0a"]
      initial_size  = 9
      min_size      = 0
      max_size      = 100
      disk_size     = 50
      tags          = { team = "a" }
    }
  }

  assert {
    condition     = aws_autoscaling_group.nodes[0].desired_capacity == 2
    error_message = "An apply must not resize the pool."
  }
}

run "lets_traffic_pass_to_and_from_existing_workers" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    worker_security_group_ids = ["sg-0e"]
    shared_security_group_ids = ["sg-0f"]
  }

  assert {
    condition     = alltrue([for id in ["sg-0e", "sg-0f"] : aws_vpc_security_group_ingress_rule.nodes_from_cluster[id].ip_protocol == "-1"]) && keys(aws_vpc_security_group_egress_rule.workers_to_nodes) == ["sg-0e"]
    error_message = "Workers must reach the nodes."
  }

  assert {
    condition = keys(aws_vpc_security_group_ingress_rule.workers_from_nodes) == [
      "sg-0e 4 -1 -1", "sg-0e icmp -1 -1", "sg-0e tcp 0 2378", "sg-0e tcp 2381 65535", "sg-0e udp 0 65535",
    ]
    error_message = "Nodes must reach the workers, on every port but etcd's."
  }

  assert {
    condition     = aws_vpc_security_group_ingress_rule.control_plane_from_nodes["sg-0f udp 8472 8472"].security_group_id == "sg-0f"
    error_message = "A group that the control plane shares must be opened to tunnels."
  }

  assert {
    condition     = length(aws_launch_template.nodes[0].network_interfaces[0].security_groups) == 2
    error_message = "The workers' groups must not be attached."
  }
}

run "leaves_the_tag_to_another_group" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    tag_security_group = false
  }

  assert {
    condition     = keys(aws_security_group.nodes.tags) == tolist(["karpenter.sh/discovery"])
    error_message = "The group must not have the cluster's tag."
  }
}

run "adds_no_rule_to_other_groups_if_asked" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    create_control_plane_rules = false
    worker_security_group_ids  = ["sg-0e"]
  }

  assert {
    condition     = length(aws_vpc_security_group_ingress_rule.workers_from_nodes) + length(aws_vpc_security_group_egress_rule.workers_to_nodes) == 0
    error_message = "The workers' groups must be left alone."
  }

  assert {
    condition     = length(aws_vpc_security_group_ingress_rule.control_plane_from_nodes) + length(aws_vpc_security_group_egress_rule.control_plane_to_nodes) == 0
    error_message = "The control plane's groups must be left alone."
  }
}

run "uses_an_existing_profile" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    create_instance_profile = false
  }

  assert {
    condition     = length(aws_iam_role.nodes) == 0 && output.instance_profile == "nodes.prod"
    error_message = "No role may be made."
  }
}

# These 8200 characters take 16400 bytes.
run "refuses_user_data_over_16_kib" {
  command = plan

  module {
    source = "./nodes"
  }

  variables {
    pool = {
      name          = "workers"
      user_data     = replace(format("%8200s", ""), " ", "é")
      image         = "ami-0abc"
      instance_type = "m6i.large"
      subnet_ids    = ["subnet-0a"]
      initial_size  = 2
      min_size      = 0
      max_size      = 100
      disk_size     = 50
      tags          = { team = "a" }
    }
  }

  expect_failures = [aws_launch_template.nodes]
}

run "refuses_an_image_for_another_architecture" {
  command = plan

  module {
    source = "./nodes"
  }

  override_data {
    target = data.aws_ami.nodes
    values = {
      architecture = "arm64"
    }
  }

  expect_failures = [aws_launch_template.nodes]
}
