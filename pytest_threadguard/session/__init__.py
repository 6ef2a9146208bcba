"""Where is pytest now?"""
