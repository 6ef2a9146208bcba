"""What does this frame, code or object say?"""
