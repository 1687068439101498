from duly.web.app import Route

ROUTES = [Route("/answer/", "duly.chat.link_page:build", exposed=True)]
