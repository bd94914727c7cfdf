# The server's permissions, firewall, balancer and name.

mock_provider "aws" {
  mock_resource "aws_lb" {
    defaults = {
      arn = "arn:aws:elasticloadbalancing:eu-west-1:111122223333:loadbalancer/net/join/1"
    }
  }

  mock_resource "aws_lb_target_group" {
    defaults = {
      arn = "arn:aws:elasticloadbalancing:eu-west-1:111122223333:targetgroup/join/1"
    }
  }
}

variables {
  name                             = "join-prod"
  server_name                      = "join.prod.example"
  region                           = "eu-west-1"
  vpc_id                           = "vpc-0abc"
  vpc_has_dns                      = true
  subnet_ids                       = ["subnet-0a"]
  instance_ids                     = { "10.0.1.10" = "i-0abc" }
  autoscaling_groups               = []
  role_names                       = ["control-plane"]
  kms_key_arn                      = null
  assume_role_arns                 = []
  control_plane_security_group_ids = ["sg-0c"]
  create_control_plane_rules       = true
  client_security_group_ids        = { nodes = "sg-0d" }
  create_dns_record                = true
  dns_zone_id                      = null
}

run "is_private_and_keeps_the_callers_address" {
  command = plan

  module {
    source = "./server"
  }

  assert {
    condition     = jsondecode(aws_iam_role_policy.server["control-plane"].policy).Statement == [{ Action = "ec2:DescribeInstances", Effect = "Allow", Resource = ["*"] }]
    error_message = "The server must get one permission."
  }

  assert {
    condition     = aws_lb.server[0].internal && aws_lb.server[0].enable_cross_zone_load_balancing && length(aws_lb.server[0].security_groups) == 1
    error_message = "The balancer must be internal and cross-zone, with a security group."
  }

  assert {
    condition     = aws_lb_listener.server[0].protocol == "TCP" && tobool(aws_lb_target_group.server[0].preserve_client_ip)
    error_message = "The balancer must pass TCP through and keep the caller's address."
  }

  assert {
    condition     = aws_lb_target_group.server[0].health_check[0].protocol == "HTTPS" && aws_lb_target_group.server[0].health_check[0].path == "/readyz"
    error_message = "The health check must be HTTPS /readyz."
  }

  assert {
    condition = alltrue([
      for rule in [
        aws_vpc_security_group_ingress_rule.server_from_nodes["sg-0c from nodes"],
        aws_vpc_security_group_ingress_rule.server_from_balancer["sg-0c"],
        aws_vpc_security_group_ingress_rule.balancer_from_nodes["nodes"],
        aws_vpc_security_group_egress_rule.balancer_to_server["sg-0c"],
      ] : rule.from_port == 10443 && rule.to_port == 10443 && rule.cidr_ipv4 == null
    ])
    error_message = "Each hop must be open on 10443, to a security group only."
  }

  assert {
    condition     = aws_route53_zone.server[0].name == "join.prod.example" && one(aws_route53_zone.server[0].vpc).vpc_id == "vpc-0abc"
    error_message = "The zone must be private, and for the server's name alone."
  }
}

run "opens_the_port_directly_for_an_address" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    server_name = "10.0.1.10"
  }

  assert {
    condition     = length(aws_lb.server) + length(aws_route53_zone.server) == 0 && length(aws_vpc_security_group_ingress_rule.server_from_nodes) == 1
    error_message = "There must be a rule, and no balancer or zone."
  }
}

run "grants_the_key_and_roles_that_are_named" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    kms_key_arn      = "key"
    assume_role_arns = ["role"]
  }

  assert {
    condition     = [for s in jsondecode(aws_iam_role_policy.server["control-plane"].policy).Statement : one(s.Resource)] == ["*", "key", "role"]
    error_message = "Each permission must be limited to what was named."
  }
}

run "uses_an_existing_zone" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    dns_zone_id = "Z1"
  }

  override_data {
    target = data.aws_route53_zone.existing
    values = {
      name = "prod.example"
    }
  }

  assert {
    condition     = length(aws_route53_zone.server) == 0 && aws_route53_record.server[0].zone_id == "Z1"
    error_message = "The record must go in the existing zone."
  }
}

run "refuses_a_zone_for_another_domain" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    dns_zone_id = "Z1"
  }

  override_data {
    target = data.aws_route53_zone.existing
    values = {
      name = "od.example"
    }
  }

  expect_failures = [data.aws_route53_zone.existing]
}

run "refuses_a_vpc_without_dns" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    vpc_has_dns = false
  }

  expect_failures = [aws_route53_zone.server]
}

run "registers_a_control_plane_group" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    autoscaling_groups = ["control-plane"]
  }

  override_data {
    target = data.aws_autoscaling_group.control_plane
    values = {
      health_check_type = "EC2"
    }
  }

  assert {
    condition     = length(aws_autoscaling_attachment.control_plane) == 1
    error_message = "The group must be attached."
  }
}

run "refuses_a_group_that_would_terminate_unready_instances" {
  command = plan

  module {
    source = "./server"
  }

  variables {
    autoscaling_groups = ["control-plane"]
  }

  override_data {
    target = data.aws_autoscaling_group.control_plane
    values = {
      health_check_type = "ELB"
    }
  }

  expect_failures = [data.aws_autoscaling_group.control_plane]
}
