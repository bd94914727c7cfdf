output "url" {
  description = "The server's URL."
  value       = format(strcontains(var.server_name, ":") ? "https://[%s]:%d" : "https://%s:%d", var.server_name, local.port)
}

output "balancer_dns_name" {
  description = "The name that AWS gave to the balancer, or null."
  value       = one(aws_lb.server[*].dns_name)
}

output "balancer_security_group_id" {
  description = "The balancer's security group, or null."
  value       = one(aws_security_group.balancer[*].id)
}

output "record_name" {
  description = "The name of the DNS record, or null."
  value       = one(aws_route53_record.server[*].name)
}
