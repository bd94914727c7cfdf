output "url" {
  description = "The server's URL."
  value       = format(strcontains(var.server_name, ":") ? "https://[%s]:%d" : "https://%s:%d", var.server_name, local.port)
}

output "balancer_address" {
  description = "The balancer's address, or null."
  value       = one(google_compute_forwarding_rule.server[*].ip_address)
}

output "record_name" {
  description = "The name of the DNS record, or null."
  value       = one(google_dns_record_set.server[*].name)
}
